#include "ops/kernels/convolution/winograd.h"

#include "ops/kernels/convolution/winograd_registers.h"
#include "ops/kernels/convolution/winograd_transforms.h"
#include "ops/kernels/elementwise/activations.h"
#include "ops/kernels/gemm/panel.h"

namespace jitney::JITNEY_ISA::winograd {
namespace {

using gemm::kWidth;
using kernels::Winograd;

constexpr int64_t kPoints = Winograd::kPoints;
// Each window must hold a value within this factor of its tile's largest.
constexpr float kWidestRange = 16;

struct Tile {
  int64_t sample, front, top, left;  // Where its inputs begin, which may be in the padding.
  int64_t rows, columns;             // Of its outputs.
  int64_t output;                    // The offset of the first.
  bool is_direct;
};

struct Block {
  int64_t count;
  Tile tiles[Winograd::kMaxBlockTiles];
};

// Some input channels of one plane of the kernel, in the panel that starts at `column`.
struct Chunk {
  int64_t column, z, channel, channels;
};

// The strides of the transformed inputs: between rows of points, points of a row, tiles, and
// vectors of channels.
struct InputLayout {
  int64_t row, point, tile, vector;

  explicit InputLayout(const Winograd::Blocking& b)
      : row(kIn * b.input_stride),
        point(b.transforms_in_registers ? kLanes : b.input_stride),
        tile(b.transforms_in_registers ? kIn * kLanes : b.k_size),
        vector(b.transforms_in_registers ? b.block_tiles * tile : kLanes) {}
};

class Convolution {
 public:
  Convolution(const Winograd::Problem& problem, float* scratch)
      : p_(problem),
        b_(Winograd::blocking(problem, kIsa)),
        layout_(b_),
        scratch_(scratch),
        height_(p_.height.output_size()),
        width_(p_.width.output_size()),
        panels_(ceil_div(p_.outputs, kWidth)) {
    gemm::fill_offsets(input_rows_, b_.block_tiles, b_.k_size);
    gemm::fill_offsets(sum_rows_, b_.block_tiles,
                       b_.keeps_weights ? round_up(p_.outputs, kLanes) : kWidth);
  }

  void run(const cpu::Executor& executor) const {
    b_.keeps_weights ? run_with_whole_weights(executor) : run_with_whole_inputs(executor);
  }

 private:
  struct Workspace {
    float *patch, *sums;
    float* piece;  // Of the transformed operand that is not kept whole.
  };

  [[nodiscard]] Workspace workspace(int64_t worker) const {
    float* patch = scratch_ + b_.scratch.worker_offset(worker);
    float* sums = patch + kPoints * b_.k_size;
    return {patch, sums, sums + kPoints * b_.sum_stride};
  }

  void run_with_whole_weights(const cpu::Executor& executor) const {
    executor.for_ranges(panels_ * kIn, true, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task / kIn * kWidth;
        const int64_t row = task % kIn;
        float* to = scratch_ + row * kIn * b_.weight_stride + column * b_.k_size;
        for (int64_t z = 0; z < p_.depth.kernel; ++z) {
          transform_panel({column, z, 0, p_.channels}, row,
                          to + z * p_.channels * gemm::panel_stride(p_.outputs - column));
        }
      }
    });
    const int64_t groups = ceil_div(b_.tiles, gemm::kRows);
    kernels::for_workers(executor, groups, true, [&](int64_t worker, int64_t begin, int64_t end) {
      const Workspace w = workspace(worker);
      Block block;
      end = min(end * gemm::kRows, b_.tiles);
      for (int64_t first = begin * gemm::kRows; first < end; first += b_.block_tiles) {
        locate(first, min(b_.block_tiles, end - first), block);
        for (int64_t i = 0; i < block.count; ++i) transform_tile(block.tiles[i], i, w, w.piece);
        for (int64_t point = 0; point < kPoints; ++point) {
          const float* weights = scratch_ + point * b_.weight_stride;
          for (int64_t column = 0; column < p_.outputs; column += kWidth) {
            const float* panel = weights + column * b_.k_size;
            const bool is_last = column + kWidth >= p_.outputs;
            gemm::multiply_panel(
                {.input = w.piece + point * b_.input_stride,
                 .input_rows = input_rows_,
                 .run_length = b_.k_size,
                 .panel = panel,
                 .columns = gemm::panel_stride(p_.outputs - column),
                 .output = w.sums + point * b_.sum_stride + column,
                 .output_rows = sum_rows_,
                 .next_panel = is_last ? weights + b_.weight_stride : panel + kWidth * b_.k_size},
                block.count);
          }
        }
        finish(block, w, 0, p_.outputs);
      }
    });
  }

  void run_with_whole_inputs(const cpu::Executor& executor) const {
    Block block;
    for (int64_t first = 0; first < b_.tiles; first += b_.block_tiles) {
      locate(first, min(b_.block_tiles, b_.tiles - first), block);
      const auto transform = [&](int64_t worker, int64_t begin, int64_t end) {
        const Workspace w = workspace(worker);
        for (int64_t i = begin; i < end; ++i) transform_tile(block.tiles[i], i, w, scratch_);
      };
      kernels::for_workers(executor, block.count, true, transform);
      const auto multiply_panels = [&](int64_t worker, int64_t begin, int64_t end) {
        const Workspace w = workspace(worker);
        for (int64_t column = begin * kWidth; column < end * kWidth; column += kWidth) {
          for (Chunk chunk = first_chunk(column); chunk.column == column; chunk = after(chunk)) {
            kRegisters == 32 && b_.transforms_in_registers
                ? multiply_chunk_in_registers(chunk, block.count, w)
                : multiply_chunk(chunk, block.count, w);
          }
          finish(block, w, column, min(kWidth, p_.outputs - column));
        }
      };
      kernels::for_workers(executor, panels_, true, multiply_panels);
    }
  }

  [[nodiscard]] Chunk first_chunk(int64_t column) const {
    return {column, 0, 0, min(b_.chunk_channels, p_.channels)};
  }

  [[nodiscard]] Chunk after(const Chunk& chunk) const {
    const int64_t channel = chunk.channel + chunk.channels;
    if (channel < p_.channels) {
      return {chunk.column, chunk.z, channel, min(b_.chunk_channels, p_.channels - channel)};
    }
    if (chunk.z + 1 == p_.depth.kernel) return first_chunk(chunk.column + kWidth);
    return {chunk.column, chunk.z + 1, 0, min(b_.chunk_channels, p_.channels)};
  }

  [[nodiscard]] const float* tap_weights(const Chunk& chunk, int64_t tap) const {
    return p_.weights + chunk.column * 9 * b_.k_size +
           ((chunk.z * 9 + tap) * p_.channels + chunk.channel) *
               gemm::panel_stride(p_.outputs - chunk.column);
  }

  // Adds a chunk's terms to the sums of all points. The products prefetch the next chunk's taps.
  void multiply_chunk(const Chunk& chunk, int64_t tiles, const Workspace& w) const {
    const Chunk next = after(chunk);
    const int64_t k = chunk.z * p_.channels + chunk.channel;
    gemm::PanelProduct product{.input = nullptr,
                               .input_rows = input_rows_,
                               .run_length = chunk.channels,
                               .panel = nullptr,
                               .columns = gemm::panel_stride(p_.outputs - chunk.column),
                               .output = nullptr,
                               .output_rows = sum_rows_,
                               .accumulates = k > 0};
    for (int64_t point = 0; point < kPoints; ++point) {
      if (point % kIn == 0) transform_panel(chunk, point / kIn, w.piece);
      product.input = scratch_ + point * b_.input_stride + k;
      product.panel = w.piece + point % kIn * b_.weight_stride;
      product.output = w.sums + point * b_.sum_stride;
      const bool prefetches = point % 4 == 0 && next.column < p_.outputs;
      product.next_panel = prefetches ? tap_weights(next, point / 4) : nullptr;
      gemm::multiply_panel(product, tiles);
    }
  }

  // The same, one vector of outputs and one row of points at a time.
  void multiply_chunk_in_registers(const Chunk& chunk, int64_t tiles, const Workspace& w) const {
    const Chunk next = after(chunk);
    const int64_t k = chunk.z * p_.channels + chunk.channel;
    const int64_t width = gemm::panel_stride(p_.outputs - chunk.column);
    const int64_t pieces = ceil_div(width, 32);  // In which each of the next taps is prefetched.
    for (int64_t turn = 0; turn < width / kLanes * kIn; ++turn) {
      const int64_t column = turn / kIn * kLanes;
      const int64_t row = turn % kIn;
      const float* ahead =
          next.column < p_.outputs && turn < 9 * pieces
              ? tap_weights(next, turn / pieces) + turn % pieces * 32 * next.channels
              : tap_weights(chunk, 0);
      multiply_point_row({.row = row,
                          .channels = chunk.channels,
                          .taps = tap_weights(chunk, 0) + column,
                          .tap_stride = p_.channels * width,
                          .channel_stride = width,
                          .inputs = scratch_ + row * layout_.row + k / kLanes * layout_.vector,
                          .input_stride = layout_.vector,
                          .sums = w.sums + row * kIn * b_.sum_stride + column,
                          .point_stride = b_.sum_stride,
                          .tile_stride = kWidth,
                          .accumulates = k > 0,
                          .ahead = ahead},
                         tiles);
    }
  }

  void locate(int64_t first, int64_t count, Block& block) const {
    const int64_t across = ceil_div(width_, kOut);
    const int64_t down = ceil_div(height_, kOut);
    const int64_t planes = p_.depth.output_size();
    int64_t x = first % across * kOut;
    int64_t y = first / across % down * kOut;
    int64_t z = first / across / down % planes;
    int64_t sample = first / across / down / planes;
    block.count = count;
    for (int64_t i = 0; i < count; ++i) {
      block.tiles[i] = {.sample = sample,
                        .front = z - p_.depth.padding,
                        .top = y - p_.height.padding,
                        .left = x - p_.width.padding,
                        .rows = min<int64_t>(kOut, height_ - y),
                        .columns = min<int64_t>(kOut, width_ - x),
                        .output = p_.output_strides.offset(sample, z, y, x),
                        .is_direct = false};
      if (x += kOut; x >= width_) x = 0, y += kOut;
      if (y >= height_) y = 0, ++z;
      if (z == planes) z = 0, ++sample;
    }
  }

  // A pixel of a tile's inputs, or null if it lies in the padding.
  [[nodiscard]] JITNEY_INLINE const float* pixel(const Tile& tile, int64_t z, int64_t y,
                                                 int64_t x) const {
    const auto within = [](int64_t at, const WindowAxis& axis) {
      return at >= 0 && at < axis.size;
    };
    z += tile.front;
    y += tile.top;
    x += tile.left;
    if (!within(z, p_.depth) || !within(y, p_.height) || !within(x, p_.width)) return nullptr;
    return p_.input + p_.input_strides.offset(tile.sample, z, y, x);
  }

  // Copies plane `z` of a tile's inputs to [6][6][channels], with zeros for the padding.
  void copy_plane(const Tile& tile, int64_t z, float* to) const {
    const int64_t channels = p_.channels;
    for (int64_t i = 0; i < kPoints; ++i, to += channels) {
      const float* from = pixel(tile, z, i / kIn, i % kIn);
      for (int64_t c = 0; c < channels; c += kLanes) {
        store(to + c, from == nullptr ? F32{} : load<F32>(from + c));
      }
    }
  }

  // Writes row `index` of each point's matrix in `inputs`, and decides how the tile is summed.
  void transform_tile(Tile& tile, int64_t index, const Workspace& w, float* inputs) const {
    const int64_t channels = p_.channels;
    const InputLayout layout = layout_;
    float* to = inputs + index * layout.tile;
    // Magnitudes are compared as integers, among which NaN is the largest.
    I32 largest{};
    for (int64_t z = 0; z < p_.depth.kernel; ++z) {
      const float* from = pixel(tile, z, 0, 0);
      int64_t row_stride = p_.input_strides.row;
      int64_t pixel_stride = p_.input_strides.pixel;
      if (from == nullptr || pixel(tile, z, kIn - 1, kIn - 1) == nullptr) {
        copy_plane(tile, z, w.patch);
        from = w.patch, row_stride = kIn * channels, pixel_stride = channels;
      }
      for (int64_t c = 0; c < channels; c += kLanes, to += layout.vector) {
        F32 half[kIn][kIn];
        for (int y = 0; y < kIn; ++y) {
          F32 row[kIn];
          unrolled<kIn>([&](auto x) JITNEY_LAMBDA {
            row[x] = load<F32>(from + y * row_stride + x * pixel_stride + c);
            largest = max(largest, bits_as<I32>(abs(row[x])));
          });
          transform_inputs(row, [&](int x, F32 value) JITNEY_LAMBDA { half[x][y] = value; });
        }
        for (int x = 0; x < kIn; ++x) {
          float* column = to + x * layout.point;
          transform_inputs(half[x], [&](int y, F32 value)
                                        JITNEY_LAMBDA { store(column + y * layout.row, value); });
        }
      }
    }
    const auto peak = bits_as<float>(max_lane(largest));
    tile.is_direct = !(peak < Winograd::kMaxMagnitude) || (peak > 0 && !is_even(tile, peak));
  }

  // Whether each window of a tile holds a value that is close enough to `peak` in magnitude.
  [[nodiscard]] bool is_even(const Tile& tile, float peak) const {
    const F32 least = splat<F32>(peak / kWidestRange);
    const auto is_large = [&](int64_t y, int64_t x) {
      for (int64_t z = 0; z < p_.depth.kernel; ++z) {
        const float* from = pixel(tile, z, y, x);
        for (int64_t c = 0; from != nullptr && c < p_.channels; c += kLanes) {
          if (any(abs(load<F32>(from + c)) >= least)) return true;
        }
      }
      return false;
    };
    // Every window holds one of the four central pixels.
    if (is_large(2, 2) && is_large(2, 3) && is_large(3, 2) && is_large(3, 3)) return true;
    for (int64_t y = 0; y < tile.rows; ++y) {
      for (int64_t x = 0; x < tile.columns; ++x) {
        bool found = false;
        for (int64_t i = 4; i < 13 && !found; ++i) found = is_large(y + i / 3 % 3, x + i % 3);
        if (!found) return false;
      }
    }
    return true;
  }

  // Makes one row of points, six packed panels, of a chunk of the weights.
  void transform_panel(const Chunk& chunk, int64_t row, float* to) const {
    constexpr int kLineVectors = kernels::kLineFloats / kLanes;
    const int64_t width = gemm::panel_stride(p_.outputs - chunk.column);
    const int64_t size = chunk.channels * width;
    const int64_t tap_stride = p_.channels * width;
    const int64_t stride = b_.weight_stride;
    const float* from = tap_weights(chunk, 0);
    // The taps often share one set of the cache, so each line is used up before the next is read.
    const auto each_vector = [&](const auto& combine_rows) JITNEY_LAMBDA {
      for (int64_t i = 0; i < size; i += kernels::kLineFloats) {
        F32 taps[kLineVectors][3];
        unrolled<3 * kLineVectors>([&](auto j) JITNEY_LAMBDA {
          const float* column =
              from + j / kLineVectors * tap_stride + i + j % kLineVectors * kLanes;
          F32& tap = taps[j % kLineVectors][j / kLineVectors];
          tap = combine_rows([&](int64_t y)
                                 JITNEY_LAMBDA { return load<F32>(column + 3 * y * tap_stride); });
          pin(tap);
        });
        unrolled<kLineVectors>([&](auto v) JITNEY_LAMBDA {
          transform_weights(taps[v], [&](int x, F32 value) JITNEY_LAMBDA {
            store(to + x * stride + i + v * kLanes, value);
          });
        });
      }
    };
    const float first = kWeightMatrix.rows[row][0];
    const float second = kWeightMatrix.rows[row][1];
    const float third = kWeightMatrix.rows[row][2];
    if (row == 0 || row == kIn - 1) {
      const int64_t y = row == 0 ? 0 : 2;
      each_vector([&](const auto& tap) JITNEY_LAMBDA { return (first + third) * tap(y); });
    } else {
      each_vector([&](const auto& tap) JITNEY_LAMBDA {
        return scaled(second, tap(1), scaled(third, tap(2), first * tap(0)));
      });
    }
  }

  // Stores the output channels [column, column + columns) of a block's tiles.
  void finish(const Block& block, const Workspace& w, int64_t column, int64_t columns) const {
    for (int64_t i = 0; i < block.count; ++i) {
      const Tile& tile = block.tiles[i];
      if (tile.is_direct) {
        sum_directly(tile, w.patch, column, columns);
      } else {
        store_tile(tile, w.sums + sum_rows_[i], column, columns);
      }
      for (int64_t y = 0; y < tile.rows && gemm::needs_second_pass(p_.epilogue.activation); ++y) {
        float* row = p_.output + tile.output + y * p_.output_strides.row + column;
        activate_in_place(p_.epilogue.activation, {row, p_.output_strides.pixel}, tile.columns,
                          columns);
      }
    }
  }

  void store_tile(const Tile& tile, const float* sums, int64_t column, int64_t columns) const {
    const gemm::RegisterEpilogue e(p_.epilogue, column, tile.output + column);
    float* output = p_.output + tile.output + column;
    const int64_t stride = b_.sum_stride;
    const int64_t pixel_stride = p_.output_strides.pixel;
    const int64_t row_stride = p_.output_strides.row;
    const int64_t rows = tile.rows;
    const int64_t width = tile.columns;
    for_vectors(columns, [&](int64_t c, int64_t count) JITNEY_LAMBDA {
      F32 half[kOut][kIn];
      for (int x = 0; x < kIn; ++x) {
        F32 points[kIn];
        unrolled<kIn>([&](auto y) JITNEY_LAMBDA {
          points[y] = load<F32>(sums + (y * kIn + x) * stride + c);
        });
        transform_sums(points, [&](int y, F32 value) JITNEY_LAMBDA { half[y][x] = value; });
      }
      const gemm::VectorEpilogue epilogue(e, c, count);
      for (int64_t y = 0; y < rows; ++y) {
        transform_sums(half[y], [&](int x, F32 value) JITNEY_LAMBDA {
          if (x >= width) return;
          const int64_t at = y * row_stride + x * pixel_stride + c;
          store(output + at, epilogue(value, at), count);
        });
      }
    });
  }

  void sum_directly(const Tile& tile, float* patch, int64_t column, int64_t columns) const {
    int64_t taps[3 * Winograd::kMaxDepthTaps];  // Each is a row of three pixels.
    for (int64_t z = 0; z < p_.depth.kernel; ++z) {
      copy_plane(tile, z, patch + z * kPoints * p_.channels);
      for (int64_t y = 0; y < 3; ++y) taps[3 * z + y] = (z * kPoints + y * kIn) * p_.channels;
    }
    int64_t input_rows[kOut * kOut];
    int64_t output_rows[kOut * kOut];
    for (int64_t i = 0; i < tile.rows * tile.columns; ++i) {
      input_rows[i] = (i / tile.columns * kIn + i % tile.columns) * p_.channels;
      output_rows[i] = p_.output_strides.offset(0, 0, i / tile.columns, i % tile.columns);
    }
    for (int64_t c = column; c < column + columns; c += kWidth) {
      gemm::multiply_panel({.input = patch,
                            .input_rows = input_rows,
                            .taps = taps,
                            .tap_count = 3 * p_.depth.kernel,
                            .run_length = 3 * p_.channels,
                            .panel = p_.weights + c * 9 * b_.k_size,
                            .columns = min(kWidth, p_.outputs - c),
                            .output = p_.output + tile.output + c,
                            .output_rows = output_rows,
                            .epilogue = {p_.epilogue, c, tile.output + c}},
                           tile.rows * tile.columns);
    }
  }

  const Winograd::Problem& p_;
  const Winograd::Blocking b_;
  const InputLayout layout_;
  float* scratch_;
  int64_t height_, width_;  // Of the output.
  int64_t panels_;
  int64_t input_rows_[Winograd::kMaxBlockTiles], sum_rows_[Winograd::kMaxBlockTiles];
};

}  // namespace
}  // namespace jitney::JITNEY_ISA::winograd

template <>
void jitney::kernels::Winograd::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                              float* scratch,
                                                              const cpu::Executor& executor) {
  JITNEY_ISA::winograd::Convolution(problem, scratch).run(executor);
}
