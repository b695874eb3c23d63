// Each span of destination pixels is located, then sampled. Every layout goes through the same
// filter arithmetic, so strides never change a result.
#include "ops/kernels/warp/filters.h"
#include "ops/kernels/warp/interleave.h"
#include "ops/kernels/warp/kernel.h"
#include "ops/kernels/warp/windows.h"

namespace jitney::JITNEY_ISA {
namespace {

// Spans are taken in bands of rows, so that under a steep rotation the source lines that one row
// brings into the cache are still there for the next.
constexpr int64_t kBandRows = 256;

// What the samplers share for one image.
template <class Filter>
struct Job {
  using Stored = Filter::Pixel::Stored;
  const warp::Problem& problem;
  const warp::Images& result;
  const Stored* source;
  Filter::Pixel::Bits fill;
};

template <class Filter>
JITNEY_INLINE Filter filter_at(const Span<Filter>& span, int i) {
  using Fractions = Vec<typename Filter::Fraction, kLanes>;
  if constexpr (Filter::kTaps == 1) return Filter(Fractions{}, Fractions{});
  return Filter(load<Fractions>(span.fx + i), load<Fractions>(span.fy + i));
}

// Samples the vector of pixels at `i` wherever it lies. `row` is where the span's result begins.
template <class Filter>
__attribute__((noinline)) void sample_anywhere(const Job<Filter>& job, const Span<Filter>& span,
                                               int i, const BorderTaps<Filter::kTaps>& taps,
                                               typename Job<Filter>::Stored* row) {
  using Bits = Filter::Pixel::Bits;
  using Stored = Filter::Pixel::Stored;
  const warp::ConstImages& source = job.problem.source;
  const TapOffsets offsets(taps, source.stride_y, source.stride_x);
  const Filter filter = filter_at(span, i);
  const int count = min(span.count - i, kLanes);
  const int64_t stride_x = job.result.stride_x;
  for (int64_t c = 0; c < job.problem.channels; ++c) {
    const BorderWindow<Filter> window(job.source + c * source.stride_c, taps, offsets, job.fill);
    const Bits value = mask_for<Bits>(taps.all_fill) ? job.fill : filter(window);
    Stored* to = row + c * job.result.stride_c + i * stride_x;
    if constexpr (std::is_same_v<Bits, U32>) {
      if (stride_x == 1 && count == kLanes) {
        store(to, narrow<Stored>(value));
        continue;
      }
    }
    for (int lane = 0; lane < count; ++lane) {
      store(to + lane * stride_x, static_cast<Stored>(value[lane]));
    }
  }
}

// Warps spans of an image whose pixels hold `Channels` values side by side; of planes, for 1.
template <class Filter, int Channels>
class Sampler {
  using Stored = Filter::Pixel::Stored;
  using Windows = InnerWindows<Filter, Channels>;
  static constexpr bool kHasInnerPath = sizeof(Stored) <= 4;

 public:
  explicit Sampler(const Job<Filter>& job)
      : job_(job),
        dense_(kHasInnerPath && job.result.stride_x == Channels),
        planes_(job.problem.channels / Channels),
        bounds_(job.problem.source, dense_) {}

  JITNEY_INLINE void sample(const Span<Filter>& span, Stored* row) const {
    const int whole = span.count / kLanes * kLanes;
    int i = 0;
    if (bounds_.contain(span)) {
      sample_inner(span, 0, whole, row);
      i = whole;
    }
    while (i < span.count) {
      int end = i;
      while (end < whole && bounds_.contain(span, end)) end += kLanes;
      if (end > i) {
        sample_inner(span, i, end, row);
        i = end;
        continue;
      }
      BorderTaps<Filter::kTaps> taps;
      if (!taps.resolve(job_.problem, load<I32>(span.x + i), load<I32>(span.y + i))) {
        fill(i, min(span.count - i, kLanes), row);
      } else if (i >= whole || !sample_at_border(span, i, taps, row)) {
        sample_anywhere(job_, span, i, taps, row);
      }
      i += kLanes;
    }
  }

 private:
  __attribute__((noinline)) void sample_inner(const Span<Filter>& span, int begin, int end,
                                              Stored* row) const {
    if constexpr (kHasInnerPath) {
      const int64_t stride_y = job_.problem.source.stride_y;
      const int64_t ahead = span.ahead;
      const int64_t below = 2 * job_.result.stride_y;
      for (int64_t plane = 0; plane < planes_; ++plane) {
        const Stored* from = job_.source + plane * job_.problem.source.stride_c;
        Stored* to = row + plane * job_.result.stride_c;
        for (int64_t i = begin; i < end; i += kLanes) {
          // A slanted walk meets the cache's lines unevenly, so it takes more than one for each.
          constexpr int kApart = sizeof(Stored) * Channels > 8 ? 4 : 8;
          JITNEY_UNROLL
          for (int lane = 0; lane < kLanes; lane += kApart) {
            prefetch(from, ahead + span.offset[i + lane]);
            prefetch(to, below + (i + lane) * Channels);
          }
          const Windows windows(from, stride_y, span.offset + i);
          const Filter filter = filter_at(span, static_cast<int>(i));
          U32 values[Channels];
          unrolled<Channels>(
              [&](auto c) JITNEY_LAMBDA { values[c] = filter(windows.template channel<c()>()); });
          store_interleaved<Stored, Channels>(to + i * Channels, values);
        }
      }
    }
  }

  // Returns false, with nothing done, where this cannot be read by words.
  __attribute__((noinline)) bool sample_at_border(const Span<Filter>& span, int i,
                                                  const BorderTaps<Filter::kTaps>& taps,
                                                  Stored* row) const {
    if constexpr (kHasInnerPath) {
      BorderPixels<Filter, Channels> pixels;
      if (!bounds_.usable() || !pixels.locate(job_.problem.source, taps)) return false;
      const Filter filter = filter_at(span, i);
      for (int64_t plane = 0; plane < planes_; ++plane) {
        pixels.fetch(job_.source + plane * job_.problem.source.stride_c, taps, job_.fill);
        U32 values[Channels];
        unrolled<Channels>([&](auto c) JITNEY_LAMBDA {
          values[c] = taps.all_fill != 0 ? job_.fill : filter(pixels.template channel<c()>());
        });
        store_interleaved<Stored, Channels>(row + plane * job_.result.stride_c + i * Channels,
                                            values);
      }
    }
    return kHasInnerPath;
  }

  JITNEY_INLINE void fill(int i, int count, Stored* row) const {
    const auto value = static_cast<Stored>(job_.fill[0]);
    const warp::Images& result = job_.result;
    if (dense_ && count == kLanes) {
      for (int64_t plane = 0; plane < planes_; ++plane) {
        Stored* to = row + plane * result.stride_c + i * Channels;
        prefetch(to, 2 * result.stride_y);
        JITNEY_UNROLL
        for (int k = 0; k < Channels; ++k)
          store(to + k * kLanes, splat<Vec<Stored, kLanes>>(value));
      }
      return;
    }
    for (int x = i; x < i + count; ++x) {
      for (int64_t c = 0; c < job_.problem.channels; ++c) {
        store(row + c * result.stride_c + x * result.stride_x, value);
      }
    }
  }

  const Job<Filter>& job_;
  bool dense_;
  int64_t planes_;
  Windows::Bounds bounds_;
};

// Warps rows [begin, end), counted through the whole batch.
template <class Filter, int Channels>
void warp_rows(const warp::Problem& problem, const warp::Images& result, int64_t begin,
               int64_t end) {
  using Pixel = Filter::Pixel;
  using Stored = Pixel::Stored;
  const auto fill = Pixel::encode(splat<Reals<Pixel>>(static_cast<Pixel::Real>(problem.fill)));
  Span<Filter> span;
  while (begin < end) {
    const int64_t n = begin / result.height;
    const int64_t top = begin % result.height;
    const int64_t rows = min(min(kBandRows, result.height - top), end - begin);
    const Job<Filter> job{
        problem, result,
        static_cast<const Stored*>(problem.source.data) + n * problem.source.stride_n, fill};
    const Locator<Filter> locator(problem, problem.maps[n]);
    const Sampler<Filter, Channels> sampler(job);
    Stored* image = static_cast<Stored*>(result.data) + n * result.stride_n;
    for (int64_t x = 0; x < result.width; x += kSpan) {
      const auto count = static_cast<int>(min<int64_t>(kSpan, result.width - x));
      for (int64_t y = top; y < top + rows; ++y) {
        locator.locate(x, y, count, std::integral_constant<int, Channels>{}, span);
        sampler.sample(span, image + y * result.stride_y + x * result.stride_x);
      }
    }
    begin += rows;
  }
}

using RowKernel = void (*)(const warp::Problem&, const warp::Images&, int64_t, int64_t);

template <class Filter>
RowKernel for_layout(const warp::Problem& problem, const warp::Images& result) {
  if constexpr (sizeof(typename Filter::Pixel::Stored) <= 4) {
    if (problem.source.stride_c == 1 && result.stride_c == 1) {
      if (problem.channels == 3) return warp_rows<Filter, 3>;
      if (problem.channels == 4) return warp_rows<Filter, 4>;
    }
  }
  return warp_rows<Filter, 1>;
}

template <class Pixel>
RowKernel for_mode(const warp::Problem& problem, const warp::Images& result) {
  if (problem.mode == warp::Mode::nearest) return for_layout<Nearest<Pixel>>(problem, result);
  if (problem.mode == warp::Mode::bilinear) return for_layout<Bilinear<Pixel>>(problem, result);
  return for_layout<Bicubic<Pixel>>(problem, result);
}

RowKernel for_type(const warp::Problem& problem, const warp::Images& result) {
  switch (problem.type) {
    case warp::PixelType::uint8:
      return for_mode<Uint8>(problem, result);
    case warp::PixelType::uint16:
      return for_mode<Uint16>(problem, result);
    case warp::PixelType::float16:
      return for_mode<Float16>(problem, result);
    case warp::PixelType::bfloat16:
      return for_mode<BFloat16>(problem, result);
    case warp::PixelType::float32:
      return for_mode<Float32>(problem, result);
    case warp::PixelType::float64:
      break;
  }
  return for_mode<Float64>(problem, result);
}

}  // namespace
}  // namespace jitney::JITNEY_ISA

template <>
void jitney::warp::Forward::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                          const Images& result,
                                                          const cpu::Executor& executor) {
  const auto kernel = JITNEY_ISA::for_type(problem, result);
  const int64_t rows = problem.batch * result.height;
  executor.for_ranges(rows, rows * result.width * problem.channels >= 16384,
                      [&](int64_t begin, int64_t end) { kernel(problem, result, begin, end); });
}
