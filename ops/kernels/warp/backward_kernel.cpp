// The warp's backward pass. Each task owns some channels of one image, so no two threads add to the
// same pixel.
#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/warp/filters.h"
#include "ops/kernels/warp/interleave.h"
#include "ops/kernels/warp/kernel.h"
#include "ops/kernels/warp/windows.h"

namespace jitney::JITNEY_ISA {
namespace {

template <class Filter>
class BackwardTask {
  using Pixel = Filter::Pixel;
  using Real = Pixel::Real;
  using Stored = Pixel::Stored;
  using V = Reals<Pixel>;
  using Windows = InteriorWindows<Filter, 1>;
  static constexpr int kTaps = Filter::kTaps;

 public:
  BackwardTask(const warp::Problem& problem, const warp::Gradients& gradients, int64_t n,
               int64_t first_channel, int64_t channels)
      : problem_(problem),
        grad_result_(gradients.grad_result),
        grad_source_(gradients.grad_source),
        map_(problem.maps[n]),
        channels_(channels),
        needs_map_gradient_(gradients.grad_maps != nullptr && kTaps > 1),
        source_(static_cast<const Stored*>(problem.source.data) + n * problem.source.stride_n +
                first_channel * problem.source.stride_c),
        grad_result_data_(static_cast<const Real*>(grad_result_.data) + n * grad_result_.stride_n +
                          first_channel * grad_result_.stride_c),
        grad_source_data_(grad_source_.data == nullptr
                              ? nullptr
                              : static_cast<Real*>(grad_source_.data) + n * grad_source_.stride_n +
                                    first_channel * grad_source_.stride_c),
        // The interior path uses the span's offsets for the source and for its gradient.
        bounds_(problem.source,
                sizeof(Real) == 4 && (grad_source_data_ == nullptr ||
                                      (grad_source_.stride_x == 1 &&
                                       grad_source_.stride_y == problem.source.stride_y))) {}

  // Returns these channels' contribution to the map's gradient.
  warp::Matrix run() {
    if (grad_source_data_ != nullptr) clear_source_gradient();
    const Locator<Filter> locator(problem_, map_);
    for (int64_t y = 0; y < grad_result_.height; ++y) {
      for (int64_t x = 0; x < grad_result_.width; x += kSpanPixels) {
        const auto count = static_cast<int>(min<int64_t>(kSpanPixels, grad_result_.width - x));
        locator.locate(x, y, count, std::integral_constant<int, 1>{}, span_);
        run_span(grad_result_data_ + y * grad_result_.stride_y + x * grad_result_.stride_x);
        if (needs_map_gradient_) add_to_map_gradient(x, y);
      }
    }
    return map_gradient_;
  }

 private:
  void clear_source_gradient() const {
    const int64_t pixels = grad_source_.height * grad_source_.width;
    if (grad_source_.stride_x == 1 || grad_source_.stride_x == channels_) {
      std::memset(grad_source_data_, 0, channels_ * pixels * sizeof(Real));
      return;
    }
    for (int64_t i = 0; i < pixels; ++i) {
      std::memset(grad_source_data_ + i * grad_source_.stride_x, 0, channels_ * sizeof(Real));
    }
  }

  void run_span(const Real* row) {
    const int full_vectors_end = span_.count / kLanes * kLanes;
    for (int i = 0; i < span_.count; i += kLanes) {
      store(grad_u_ + i, V{});
      store(grad_v_ + i, V{});
    }
    for (int i = 0; i < span_.count;) {
      int end = i;
      while (end < full_vectors_end && bounds_.contain(span_, end)) end += kLanes;
      if (end > i) {
        run_interior(row, i, end);
        i = end;
      } else {
        run_at_border(row, i);
        i += kLanes;
      }
    }
  }

  struct Weights {
    V x[kTaps], y[kTaps];
  };
  [[nodiscard]] JITNEY_INLINE Weights weights_at(int i) const {
    Weights w;
    Filter::weights(kTaps > 1 ? load<V>(span_.fx + i) : V{}, w.x);
    Filter::weights(kTaps > 1 ? load<V>(span_.fy + i) : V{}, w.y);
    return w;
  }

  [[nodiscard]] JITNEY_INLINE V load_gradient(const Real* row, int i, int count) const {
    prefetch(row, 4 * grad_result_.stride_y + i * grad_result_.stride_x);
    if (grad_result_.stride_x == 1) return load<V>(row + i, count);
    // The gradient of sum() is broadcast.
    if (grad_result_.stride_x == 0 && count == kLanes) return splat<V>(*row);
    return from_lanes<V>([&](int lane) JITNEY_LAMBDA {
      return lane < count ? row[(i + lane) * grad_result_.stride_x] : Real{};
    });
  }

  // Adds one channel's gradient with respect to the source coordinates.
  template <class Window>
  JITNEY_INLINE void add_coordinate_gradients(const Window& window, const Weights& w, V gradient,
                                              int i) {
    if constexpr (kTaps > 1) {
      Weights derivative;
      Filter::derivatives(load<V>(span_.fx + i), derivative.x);
      Filter::derivatives(load<V>(span_.fy + i), derivative.y);
      V along_x{};
      V along_y{};
      JITNEY_UNROLL
      for (int y = 0; y < kTaps; ++y) {
        V value{};
        V x_derivative{};
        JITNEY_UNROLL
        for (int x = 0; x < kTaps; ++x) {
          const V tap = Pixel::decode(window.tap(y, x));
          value = fma(tap, w.x[x], value);
          x_derivative = fma(tap, derivative.x[x], x_derivative);
        }
        along_x = fma(x_derivative, w.y[y], along_x);
        along_y = fma(value, derivative.y[y], along_y);
      }
      // A pixel with a zero gradient adds nothing, even if its taps are NaN.
      store(grad_u_ + i, fma(gradient, gradient != 0 ? along_x : V{}, load<V>(grad_u_ + i)));
      store(grad_v_ + i, fma(gradient, gradient != 0 ? along_y : V{}, load<V>(grad_v_ + i)));
    }
  }

  __attribute__((noinline)) void run_interior(const Real* row, int begin, int end) {
    if constexpr (sizeof(Real) == 4) {
      const int64_t stride_y = problem_.source.stride_y;
      for (int64_t c = 0; c < channels_; ++c) {
        const Real* from = row + c * grad_result_.stride_c;
        if (needs_map_gradient_) {
          const Stored* plane = source_ + c * problem_.source.stride_c;
          for (int i = begin; i < end; i += kLanes) {
            prefetch(plane, span_.prefetch_offset + span_.offset[i]);
            const Windows windows(plane, stride_y, span_.offset + i);
            add_coordinate_gradients(windows.template channel<0>(), weights_at(i),
                                     load_gradient(from, i, kLanes), i);
          }
        }
        if (grad_source_data_ != nullptr)
          scatter_interior(from, begin, end, grad_source_data_ + c * grad_source_.stride_c);
      }
    }
  }

  // Adds one row of taps at a time. The taps of neighbouring pixels overlap, and a load that partly
  // overlaps a recent store stalls, so consecutive iterations take pixels a vector apart.
  __attribute__((noinline)) void scatter_interior(const Real* from, int begin, int end,
                                                  Real* plane) const {
    using TapRow = Vec<Real, kTaps>;
    alignas(64) Real contributions[kTaps][kSpanPixels * kTaps];
    for (int i = begin; i < end; i += kLanes) {
      const Weights w = weights_at(i);
      const V gradient = load_gradient(from, i, kLanes);
      prefetch(plane, span_.prefetch_offset + span_.offset[i]);
      JITNEY_UNROLL
      for (int y = 0; y < kTaps; ++y) {
        U32 contribution[kTaps];
        JITNEY_UNROLL
        for (int x = 0; x < kTaps; ++x) contribution[x] = bits_as<U32>(gradient * w.y[y] * w.x[x]);
        store_interleaved<uint32_t, kTaps>(
            reinterpret_cast<uint32_t*>(contributions[y] + i * kTaps), contribution);
      }
    }
    const int64_t stride_y = grad_source_.stride_y;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int64_t i = begin + lane; i < end; i += kLanes) {
        Real* first = plane + span_.offset[i];
        JITNEY_UNROLL
        for (int y = 0; y < kTaps; ++y) {
          Real* to = first + y * stride_y;
          store(to, load<TapRow>(to) + load<TapRow>(contributions[y] + i * kTaps));
        }
      }
    }
  }

  __attribute__((noinline)) void run_at_border(const Real* row, int i) {
    BorderTaps<kTaps> taps;
    if (!taps.resolve(problem_, load<I32>(span_.x + i), load<I32>(span_.y + i))) return;
    const int count = min(span_.count - i, kLanes);
    const Weights w = weights_at(i);
    const auto gradient_of = [&](int64_t c) JITNEY_LAMBDA {
      return mask_for<V>(taps.all_fill) ? V{}
                                        : load_gradient(row + c * grad_result_.stride_c, i, count);
    };
    if (needs_map_gradient_) {
      const warp::ConstImages& source = problem_.source;
      const TapOffsets offsets(taps, source.stride_y, source.stride_x);
      const auto fill = Pixel::encode(splat<V>(static_cast<Real>(problem_.fill)));
      for (int64_t c = 0; c < channels_; ++c) {
        const StridedWindow<Filter> window(source_ + c * source.stride_c, taps, offsets, fill);
        add_coordinate_gradients(window, w, gradient_of(c), i);
      }
    }
    if (grad_source_data_ == nullptr) return;
    const TapOffsets offsets(taps, grad_source_.stride_y, grad_source_.stride_x);
    for (int64_t c = 0; c < channels_; ++c) {
      const V gradient = gradient_of(c);
      Real* plane = grad_source_data_ + c * grad_source_.stride_c;
      for (int y = 0; y < kTaps; ++y) {
        for (int x = 0; x < kTaps; ++x) {
          const V contribution =
              mask_for<V>(taps.x_is_fill[x] | taps.y_is_fill[y]) ? V{} : gradient * w.y[y] * w.x[x];
          JITNEY_UNROLL
          for (int lane = 0; lane < kLanes; ++lane)
            plane[offsets.at[y][x][lane]] += contribution[lane];
        }
      }
    }
  }

  // With (u, v) = (U / w, V / w), the map's three rows receive grad_u / w, grad_v / w and
  // -(grad_u u + grad_v v) / w, each times (x, y, 1).
  __attribute__((noinline)) void add_to_map_gradient(int64_t x, int64_t y) {
    using D = Vec<double>;
    const double* m = map_.m;
    const auto yd = static_cast<double>(y);
    D sums[3] = {};
    D sums_times_x[3] = {};
    D xs = iota<D>() + static_cast<double>(x);
    const auto row = [&](int r) JITNEY_LAMBDA {
      return fma(xs, splat<D>(m[3 * r]), splat<D>(m[3 * r + 1] * yd + m[3 * r + 2]));
    };
    for (int i = 0; i < span_.count; i += kSize<D>, xs += kSize<D>) {
      const D grad_u = convert<double>(load<Vec<Real, kSize<D>>>(grad_u_ + i));
      const D grad_v = convert<double>(load<Vec<Real, kSize<D>>>(grad_v_ + i));
      const D reciprocal = ((grad_u != 0) | (grad_v != 0)) ? 1 / row(2) : D{};
      D contribution[3] = {grad_u * reciprocal, grad_v * reciprocal};
      contribution[2] = -fma(contribution[0], row(0), contribution[1] * row(1)) * reciprocal;
      JITNEY_UNROLL
      for (int r = 0; r < 3; ++r) {
        sums[r] += contribution[r];
        sums_times_x[r] = fma(contribution[r], xs, sums_times_x[r]);
      }
    }
    for (int r = 0; r < 3; ++r) {
      const double total = sum_lanes(sums[r]);
      map_gradient_.m[3 * r] += sum_lanes(sums_times_x[r]);
      map_gradient_.m[3 * r + 1] += total * yd;
      map_gradient_.m[3 * r + 2] += total;
    }
  }

  Span<Filter> span_;
  alignas(64) Real grad_u_[kSpanPixels], grad_v_[kSpanPixels];
  const warp::Problem& problem_;
  const warp::ConstImages grad_result_;
  const warp::Images grad_source_;
  const warp::Matrix& map_;
  int64_t channels_;
  bool needs_map_gradient_;
  const Stored* source_;
  const Real* grad_result_data_;
  Real* grad_source_data_;
  Windows::Bounds bounds_;
  warp::Matrix map_gradient_{};
};

template <class Filter>
void backward(const warp::Problem& problem, const warp::Gradients& gradients,
              const cpu::Executor& executor) {
  // Threads split the channels only if there are fewer images than threads. They never split
  // interleaved channels, which would cause false sharing on every cache line.
  const bool planar = gradients.grad_source.data == nullptr || gradients.grad_source.stride_x == 1;
  const int64_t parts =
      planar ? min(ceil_div(executor.threads, problem.batch), problem.channels) : 1;
  const Buffer<warp::Matrix> contributions(problem.batch * parts);
  const int64_t values =
      problem.batch * problem.channels * gradients.grad_result.height * gradients.grad_result.width;
  executor.for_ranges(problem.batch * parts, values >= 8192, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = problem.channels * (task % parts) / parts;
      const int64_t last = problem.channels * (task % parts + 1) / parts;
      contributions.data()[task] =
          BackwardTask<Filter>(problem, gradients, task / parts, first, last - first).run();
    }
  });
  if (gradients.grad_maps == nullptr) return;
  for (int64_t task = 0; task < problem.batch * parts; ++task) {
    warp::Matrix& total = gradients.grad_maps[task / parts];
    if (task % parts == 0) total = {};
    for (int k = 0; k < 9; ++k) total.m[k] += contributions.data()[task].m[k];
  }
}

template <class Pixel>
auto for_mode(warp::Mode mode) {
  if (mode == warp::Mode::nearest) return backward<Nearest<Pixel>>;
  return mode == warp::Mode::bilinear ? backward<Bilinear<Pixel>> : backward<Bicubic<Pixel>>;
}

}  // namespace
}  // namespace jitney::JITNEY_ISA

template <>
void jitney::warp::Backward::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                           const Gradients& gradients,
                                                           const cpu::Executor& executor) {
  using namespace JITNEY_ISA;
  const auto kernel = problem.type == PixelType::float64 ? for_mode<Float64>(problem.mode)
                                                         : for_mode<Float32>(problem.mode);
  kernel(problem, gradients, executor);
}
