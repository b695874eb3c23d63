// Computes a block of neighbouring pixels at once, for one vector of channels. For the common
// kernel sizes, each input of the block is loaded once and feeds every sum that needs it.
#include "ops/kernels/convolution/depthwise.h"

#include "ops/kernels/gemm/panel.h"

namespace jitney::JITNEY_ISA::depthwise {
namespace {

using Problem = kernels::Depthwise::Problem;

// The pixels in a row of a block.
constexpr int kSpan = kRegisters == 32 ? 7 : 8;
constexpr int kMaxRows = kRegisters == 32 ? 2 : 1;

// So many inputs and outputs are likely to be in L2, where prefetching only costs time.
constexpr int64_t kCachedFloats = (kIsa >= cpu::Isa::avx512 ? 384 : 192) * int64_t{1024};

// One row of inputs, with one row or one tap of the kernel for each row of the block.
struct Pass {
  int64_t input;              // An offset, which may lie in the padding.
  int64_t weights[kMaxRows];  // Offsets, or -1 for a row that does not read these inputs.
  uint32_t inside;            // Bit j says whether the pass's input j exists.
};

struct Block {
  const Problem& problem;
  const Pass *first, *last;
  int64_t input_step, weight_step;
  int64_t output, rows, pixels;
  bool prefetches;
};

// The kernel goes across the pixels, a pattern that the processor does not prefetch well. So each
// vector of channels prefetches its share of the next block's outputs and new inputs, in order.
template <int Stride>
JITNEY_INLINE void prefetch_next_block(const Block& block, int64_t channel) {
  const Problem& p = block.problem;
  if (block.first == block.last) return;
  const int64_t output = block.output + (p.output_strides.pixel + channel) * kSpan;
  const int64_t input =
      block.last[-1].input + block.input_step + (p.input_strides.pixel + channel) * kSpan * Stride;
  unrolled<kMaxRows * Stride>([&](auto r) JITNEY_LAMBDA {
    JITNEY_UNROLL
    for (int line = 0; line < kSpan * kLanes * Stride; line += kernels::kLineFloats) {
      prefetch(p.input, input - r * p.input_strides.row + line);
      if (r < kMaxRows && line < kSpan * kLanes) {
        prefetch(p.output, output + r * p.output_strides.row + line);
      }
    }
  });
}

// Adds one pass to `Rows` rows of sums. Sum i takes the inputs i * Stride + [0, Taps).
template <int Taps, int Stride, int Rows>
JITNEY_INLINE void accumulate(const Block& block, const Pass& pass, int64_t channel, int64_t lanes,
                              const int64_t* weight_rows, F32 (*sum)[kSpan]) {
  constexpr int kInputs = (kSpan - 1) * Stride + Taps;
  constexpr uint32_t kAll = (1U << kInputs) - 1;
  const Problem& p = block.problem;
  F32 weights[Rows][Taps];
  unrolled<Rows * Taps>([&](auto i) JITNEY_LAMBDA {
    weights[i / Taps][i % Taps] =
        load<F32>(p.weights + weight_rows[i / Taps] + i % Taps * block.weight_step + channel);
  });
  const int64_t step = block.input_step;
  const auto add_inputs = [&](uint32_t inside) JITNEY_LAMBDA {
    // An integer, since the address may lie outside the input.
    auto address = reinterpret_cast<uintptr_t>(p.input) + (pass.input + channel) * sizeof(float);
    unrolled<kInputs>([&](auto j) JITNEY_LAMBDA {
      if ((inside >> j & 1) != 0) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        F32 x = load<F32>(reinterpret_cast<const float*>(address), lanes);
        if constexpr (Rows * Taps > 1) pin(x);
        JITNEY_UNROLL
        for (int i = 0; i < Rows * Taps; ++i) {
          const int at = j - i % Taps;
          if (at < 0 || at % Stride != 0 || at / Stride >= kSpan) continue;
          F32& to = sum[i / Taps][at / Stride];
          to = fma(x, weights[i / Taps][i % Taps], to);
        }
      }
      address += step * sizeof(float);
      hide(address);
    });
  };
  pass.inside == kAll ? add_inputs(kAll) : add_inputs(pass.inside);
}

// With `Ragged`, there are fewer channels than lanes.
template <int Taps, int Stride, bool Ragged = false>
__attribute__((noinline)) void convolve_block(const Block& block) {
  const Problem& p = block.problem;
  const int64_t channels = p.channels;
  const int64_t lanes = Ragged ? channels : kLanes;
  const ImageStrides strides = p.output_strides;
  const gemm::RegisterEpilogue e(p.epilogue, 0, block.output);
  float* output = p.output + block.output;
  for (int64_t next = 0; next < channels; next += kLanes) {
    const int64_t c = min(next, channels - lanes);  // The last vector may overlap its neighbour.
    if (block.prefetches) prefetch_next_block<Stride>(block, next);
    F32 sum[kMaxRows][kSpan] = {};
    const Pass* pass = block.first;
    // Runs the passes that `Rows` rows from `First` on read, and no others.
    const auto run = [&]<int First, int Rows>() JITNEY_LAMBDA {
      accumulate<Taps, Stride, Rows>(block, *pass, c, lanes, pass->weights + First, sum + First);
    };
    for (; pass != block.last; ++pass) {
      if (kMaxRows == 1 || pass->weights[kMaxRows - 1] < 0) {
        run.template operator()<0, 1>();
      } else if constexpr (kMaxRows == 2) {
        pass->weights[0] < 0 ? run.template operator()<1, 1>() : run.template operator()<0, 2>();
      }
    }
    const gemm::VectorEpilogue finish(e, c, lanes);
    unrolled<kMaxRows>([&](auto r) JITNEY_LAMBDA {
      const int64_t pixels = r < block.rows ? block.pixels : 0;
      int64_t at = r * strides.row + c;
      unrolled<kSpan>([&](auto i) JITNEY_LAMBDA {
        if (i >= pixels) return;
        store(output + at, finish(sum[r][i], at), lanes);
        at += strides.pixel;
      });
    });
  }
  for (int64_t r = 0; r < block.rows && gemm::needs_second_pass(p.epilogue.activation); ++r) {
    activate_in_place(p.epilogue.activation, {output + r * strides.row, strides.pixel},
                      block.pixels, channels);
  }
}

struct Variant {
  int64_t taps, stride;
  void (*convolve)(const Block&);
};

Variant choose_variant(const Problem& p) {
  if (p.channels < kLanes) return {1, 1, convolve_block<1, 1, true>};
  const Variant variants[] = {{3, 1, convolve_block<3, 1>},
                              {3, 2, convolve_block<3, 2>},
                              {5, 1, convolve_block<5, 1>},
                              {5, 2, convolve_block<5, 2>},
                              {7, 1, convolve_block<7, 1>}};
  for (const Variant& v : variants) {
    if (p.width.dilation == 1 && p.width.kernel == v.taps && p.width.stride == v.stride) return v;
  }
  return {1, 1, convolve_block<1, 1>};
}

class Convolution {
 public:
  explicit Convolution(const Problem& problem)
      : p_(problem),
        variant_(choose_variant(problem)),
        height_(p_.height.output_size()),
        width_(p_.width.output_size()),
        // Dilated rows that are neighbours share no inputs.
        block_rows_(p_.height.dilation == 1 && p_.height.stride <= p_.height.kernel ? kMaxRows : 1),
        step_(p_.width.stride / variant_.stride),
        weight_step_(round_up(p_.channels, kLanes)),
        prefetches_(p_.batch * p_.channels * (p_.height.size * p_.width.size + height_ * width_) >
                    kCachedFloats) {}

  void run(const cpu::Executor& executor) const {
    const int64_t across = ceil_div(width_, kSpan);
    const int64_t down = ceil_div(height_, block_rows_);
    const auto part = [&](int64_t begin, int64_t end) {
      int64_t sample = begin / across / down;
      int64_t y = begin / across % down * block_rows_;
      int64_t x = begin % across * kSpan;
      for (int64_t task = begin; task < end; ++task) {
        convolve_at(sample, y, x);
        if (x += kSpan; x >= width_) x = 0, y += block_rows_;
        if (y >= height_) y = 0, ++sample;
      }
    };
    const int64_t work = height_ * width_ * p_.channels * p_.height.kernel * p_.width.kernel;
    executor.for_ranges(p_.batch * down * across, 2 * p_.batch * work >= kernels::kMinParallelWork,
                        part);
  }

 private:
  // Bit j says whether input j of a pass that starts at column `left` lies in the image.
  [[nodiscard]] uint32_t inputs_inside(int64_t left, int64_t inputs) const {
    uint32_t inside = (1U << inputs) - 1;
    for (int64_t j = 0; j < inputs && left + j * step_ < 0; ++j) inside &= ~(1U << j);
    for (int64_t j = inputs - 1; j >= 0 && left + j * step_ >= p_.width.size; --j) {
      inside &= ~(1U << j);
    }
    return inside;
  }

  void convolve_at(int64_t sample, int64_t y, int64_t x) const {
    const WindowAxis& vertical = p_.height;
    const int64_t rows = min(block_rows_, height_ - y);
    const int64_t pixels = min<int64_t>(kSpan, width_ - x);
    Pass passes[kMaxRows * kernels::Depthwise::kMaxTaps];
    Pass* last = passes;
    for (int64_t kx = 0; kx < p_.width.kernel; kx += variant_.taps) {
      const int64_t left = x * p_.width.stride - p_.width.padding + kx * p_.width.dilation;
      const uint32_t inside = inputs_inside(left, (pixels - 1) * variant_.stride + variant_.taps);
      for (int64_t i = 0; i < vertical.kernel + (rows - 1) * vertical.stride; ++i) {
        const int64_t top = y * vertical.stride - vertical.padding + i * vertical.dilation;
        if (top < 0 || top >= vertical.size) continue;
        last->input = p_.input_strides.offset(sample, 0, top, left);
        for (int r = 0; r < kMaxRows; ++r) {
          const int64_t ky = i - r * vertical.stride;
          const bool reads = r < rows && ky >= 0 && ky < vertical.kernel;
          last->weights[r] = reads ? (ky * p_.width.kernel + kx) * weight_step_ : -1;
        }
        (last++)->inside = inside;
      }
    }
    variant_.convolve({p_, passes, last, step_ * p_.input_strides.pixel, weight_step_,
                       p_.output_strides.offset(sample, 0, y, x), rows, pixels, prefetches_});
  }

  const Problem& p_;
  Variant variant_;
  int64_t height_, width_;  // Of the output.
  int64_t block_rows_;
  int64_t step_;  // Between a pass's inputs, in pixels.
  int64_t weight_step_;
  bool prefetches_;
};

}  // namespace
}  // namespace jitney::JITNEY_ISA::depthwise

template <>
void jitney::kernels::Depthwise::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                               const cpu::Executor& executor) {
  JITNEY_ISA::depthwise::Convolution(problem).run(executor);
}
