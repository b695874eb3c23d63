// A task owns some channels of one image, so no two threads add to the same pixel.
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
  using Windows = InnerWindows<Filter, 1>;
  static constexpr int kTaps = Filter::kTaps;

 public:
  BackwardTask(const warp::Problem& problem, const warp::Gradients& gradients, int64_t n,
               int64_t first_channel, int64_t channels)
      : problem_(problem),
        in_(gradients.of_result),
        out_(gradients.of_source),
        map_(problem.maps[n]),
        channels_(channels),
        wants_map_(gradients.of_maps != nullptr && kTaps > 1),
        source_(static_cast<const Stored*>(problem.source.data) + n * problem.source.stride_n +
                first_channel * problem.source.stride_c),
        from_(static_cast<const Real*>(in_.data) + n * in_.stride_n + first_channel * in_.stride_c),
        to_(out_.data == nullptr ? nullptr
                                 : static_cast<Real*>(out_.data) + n * out_.stride_n +
                                       first_channel * out_.stride_c),
        // The inner path uses the span's offsets for the source and for its gradient.
        bounds_(problem.source, sizeof(Real) == 4 && (to_ == nullptr ||
                                                      (out_.stride_x == 1 &&
                                                       out_.stride_y == problem.source.stride_y))) {
  }

  // Returns these channels' share of the map's gradient.
  warp::Matrix run() {
    if (to_ != nullptr) clear_source_gradient();
    const Locator<Filter> locator(problem_, map_);
    for (int64_t y = 0; y < in_.height; ++y) {
      for (int64_t x = 0; x < in_.width; x += kSpan) {
        const auto count = static_cast<int>(min<int64_t>(kSpan, in_.width - x));
        locator.locate(x, y, count, std::integral_constant<int, 1>{}, span_);
        run_span(from_ + y * in_.stride_y + x * in_.stride_x);
        if (wants_map_) add_to_map_gradient(x, y);
      }
    }
    return map_gradient_;
  }

 private:
  void clear_source_gradient() const {
    const int64_t pixels = out_.height * out_.width;
    if (out_.stride_x == 1 || out_.stride_x == channels_) {
      std::memset(to_, 0, channels_ * pixels * sizeof(Real));
      return;
    }
    for (int64_t i = 0; i < pixels; ++i) {
      std::memset(to_ + i * out_.stride_x, 0, channels_ * sizeof(Real));
    }
  }

  void run_span(const Real* row) {
    const int whole = span_.count / kLanes * kLanes;
    for (int i = 0; i < span_.count; i += kLanes) {
      store(by_u_ + i, V{});
      store(by_v_ + i, V{});
    }
    for (int i = 0; i < span_.count;) {
      int end = i;
      while (end < whole && bounds_.contain(span_, end)) end += kLanes;
      if (end > i) {
        run_inner(row, i, end);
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

  [[nodiscard]] JITNEY_INLINE V incoming(const Real* row, int i, int count) const {
    prefetch(row, 4 * in_.stride_y + i * in_.stride_x);
    if (in_.stride_x == 1) return load<V>(row + i, count);
    if (in_.stride_x == 0 && count == kLanes) return splat<V>(*row);  // As sum() sends.
    return from_lanes<V>([&](int lane) JITNEY_LAMBDA {
      return lane < count ? row[(i + lane) * in_.stride_x] : Real{};
    });
  }

  // Adds one channel's gradient with respect to the source coordinates.
  template <class Window>
  JITNEY_INLINE void add_slopes(const Window& window, const Weights& w, V gradient, int i) {
    if constexpr (kTaps > 1) {
      Weights slope;
      Filter::slopes(load<V>(span_.fx + i), slope.x);
      Filter::slopes(load<V>(span_.fy + i), slope.y);
      V along_x{};
      V along_y{};
      JITNEY_UNROLL
      for (int y = 0; y < kTaps; ++y) {
        V value{};
        V change{};
        JITNEY_UNROLL
        for (int x = 0; x < kTaps; ++x) {
          const V tap = Pixel::decode(window.tap(y, x));
          value = fma(tap, w.x[x], value);
          change = fma(tap, slope.x[x], change);
        }
        along_x = fma(change, w.y[y], along_x);
        along_y = fma(value, slope.y[y], along_y);
      }
      // A pixel that the loss ignores adds nothing, even if its taps are NaN.
      store(by_u_ + i, fma(gradient, gradient != 0 ? along_x : V{}, load<V>(by_u_ + i)));
      store(by_v_ + i, fma(gradient, gradient != 0 ? along_y : V{}, load<V>(by_v_ + i)));
    }
  }

  __attribute__((noinline)) void run_inner(const Real* row, int begin, int end) {
    if constexpr (sizeof(Real) == 4) {
      const int64_t stride_y = problem_.source.stride_y;
      for (int64_t c = 0; c < channels_; ++c) {
        const Real* from = row + c * in_.stride_c;
        if (wants_map_) {
          const Stored* plane = source_ + c * problem_.source.stride_c;
          for (int i = begin; i < end; i += kLanes) {
            prefetch(plane, span_.ahead + span_.offset[i]);
            const Windows windows(plane, stride_y, span_.offset + i);
            add_slopes(windows.template channel<0>(), weights_at(i), incoming(from, i, kLanes), i);
          }
        }
        if (to_ != nullptr) scatter_inner(from, begin, end, to_ + c * out_.stride_c);
      }
    }
  }

  // Adds a row of taps at a time. Neighbouring pixels overlap in part, and a load that overlaps a
  // recent store in part stalls, so pixels are taken a vector apart.
  __attribute__((noinline)) void scatter_inner(const Real* from, int begin, int end,
                                               Real* plane) const {
    using TapRow = Vec<Real, kTaps>;
    alignas(64) Real shares[kTaps][kSpan * kTaps];
    for (int i = begin; i < end; i += kLanes) {
      const Weights w = weights_at(i);
      const V gradient = incoming(from, i, kLanes);
      prefetch(plane, span_.ahead + span_.offset[i]);
      JITNEY_UNROLL
      for (int y = 0; y < kTaps; ++y) {
        U32 share[kTaps];
        JITNEY_UNROLL
        for (int x = 0; x < kTaps; ++x) share[x] = bits_as<U32>(gradient * w.y[y] * w.x[x]);
        store_interleaved<uint32_t, kTaps>(reinterpret_cast<uint32_t*>(shares[y] + i * kTaps),
                                           share);
      }
    }
    const int64_t stride_y = out_.stride_y;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int64_t i = begin + lane; i < end; i += kLanes) {
        Real* first = plane + span_.offset[i];
        JITNEY_UNROLL
        for (int y = 0; y < kTaps; ++y) {
          Real* to = first + y * stride_y;
          store(to, load<TapRow>(to) + load<TapRow>(shares[y] + i * kTaps));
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
      return mask_for<V>(taps.all_fill) ? V{} : incoming(row + c * in_.stride_c, i, count);
    };
    if (wants_map_) {
      const warp::ConstImages& source = problem_.source;
      const TapOffsets offsets(taps, source.stride_y, source.stride_x);
      const auto fill = Pixel::encode(splat<V>(static_cast<Real>(problem_.fill)));
      for (int64_t c = 0; c < channels_; ++c) {
        const BorderWindow<Filter> window(source_ + c * source.stride_c, taps, offsets, fill);
        add_slopes(window, w, gradient_of(c), i);
      }
    }
    if (to_ == nullptr) return;
    const TapOffsets offsets(taps, out_.stride_y, out_.stride_x);
    for (int64_t c = 0; c < channels_; ++c) {
      const V gradient = gradient_of(c);
      Real* plane = to_ + c * out_.stride_c;
      for (int y = 0; y < kTaps; ++y) {
        for (int x = 0; x < kTaps; ++x) {
          const V share =
              mask_for<V>(taps.x_is_fill[x] | taps.y_is_fill[y]) ? V{} : gradient * w.y[y] * w.x[x];
          JITNEY_UNROLL
          for (int lane = 0; lane < kLanes; ++lane) plane[offsets.at[y][x][lane]] += share[lane];
        }
      }
    }
  }

  // With (u, v) = (U / w, V / w), the map's three rows receive by_u / w, by_v / w and
  // -(by_u u + by_v v) / w, each times (x, y, 1).
  __attribute__((noinline)) void add_to_map_gradient(int64_t x, int64_t y) {
    using D = Vec<double>;
    const double* m = map_.m;
    const auto yd = static_cast<double>(y);
    D plain[3] = {};
    D times_x[3] = {};
    D xs = iota<D>() + static_cast<double>(x);
    const auto row = [&](int r) JITNEY_LAMBDA {
      return fma(xs, splat<D>(m[3 * r]), splat<D>(m[3 * r + 1] * yd + m[3 * r + 2]));
    };
    for (int i = 0; i < span_.count; i += kSize<D>, xs += kSize<D>) {
      const D by_u = convert<double>(load<Vec<Real, kSize<D>>>(by_u_ + i));
      const D by_v = convert<double>(load<Vec<Real, kSize<D>>>(by_v_ + i));
      const D reciprocal = ((by_u != 0) | (by_v != 0)) ? 1 / row(2) : D{};
      D share[3] = {by_u * reciprocal, by_v * reciprocal};
      share[2] = -fma(share[0], row(0), share[1] * row(1)) * reciprocal;
      JITNEY_UNROLL
      for (int r = 0; r < 3; ++r) {
        plain[r] += share[r];
        times_x[r] = fma(share[r], xs, times_x[r]);
      }
    }
    for (int r = 0; r < 3; ++r) {
      const double total = sum_lanes(plain[r]);
      map_gradient_.m[3 * r] += sum_lanes(times_x[r]);
      map_gradient_.m[3 * r + 1] += total * yd;
      map_gradient_.m[3 * r + 2] += total;
    }
  }

  Span<Filter> span_;
  alignas(64) Real by_u_[kSpan], by_v_[kSpan];
  const warp::Problem& problem_;
  const warp::ConstImages in_;
  const warp::Images out_;
  const warp::Matrix& map_;
  int64_t channels_;
  bool wants_map_;
  const Stored* source_;
  const Real* from_;
  Real* to_;
  Windows::Bounds bounds_;
  warp::Matrix map_gradient_{};
};

template <class Filter>
void backward(const warp::Problem& problem, const warp::Gradients& gradients,
              const cpu::Executor& executor) {
  // Channels are shared out only when there are too few images to go round, and never where
  // they are interleaved, as threads would then fight over every cache line.
  const bool planar = gradients.of_source.data == nullptr || gradients.of_source.stride_x == 1;
  const int64_t parts =
      planar ? min(ceil_div(executor.threads, problem.batch), problem.channels) : 1;
  const Buffer<warp::Matrix> shares(problem.batch * parts);
  const int64_t values =
      problem.batch * problem.channels * gradients.of_result.height * gradients.of_result.width;
  executor.for_ranges(problem.batch * parts, values >= 8192, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = problem.channels * (task % parts) / parts;
      const int64_t last = problem.channels * (task % parts + 1) / parts;
      shares.data()[task] =
          BackwardTask<Filter>(problem, gradients, task / parts, first, last - first).run();
    }
  });
  if (gradients.of_maps == nullptr) return;
  for (int64_t task = 0; task < problem.batch * parts; ++task) {
    warp::Matrix& total = gradients.of_maps[task / parts];
    if (task % parts == 0) total = {};
    for (int k = 0; k < 9; ++k) total.m[k] += shares.data()[task].m[k];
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
