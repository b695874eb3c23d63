// The warp's forward pass. For each span of destination pixels, it computes the source coordinates
// and then samples them. Every layout uses the same filter arithmetic, so strides never change a
// result.
#include "ops/kernels/warp/filters.h"
#include "ops/kernels/warp/interleave.h"
#include "ops/kernels/warp/kernel.h"
#include "ops/kernels/warp/windows.h"

namespace jitney::JITNEY_ISA {
namespace {

// The image is processed in bands of rows. Under a steep rotation, the source cache lines that one
// row loads are then still cached for the next row.
constexpr int64_t kBandRows = 256;

// The arguments that the sampling functions share for one image.
template <class Filter>
struct ImageContext {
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

// The general path, for any position and any strides: samples the vector of pixels at index `i` of
// the span. `row` points at the span's first result.
template <class Filter>
__attribute__((noinline)) void sample_strided(const ImageContext<Filter>& context,
                                              const Span<Filter>& span, int i,
                                              const BorderTaps<Filter::kTaps>& taps,
                                              typename ImageContext<Filter>::Stored* row) {
  using Bits = Filter::Pixel::Bits;
  using Stored = Filter::Pixel::Stored;
  const warp::ConstImages& source = context.problem.source;
  const TapOffsets offsets(taps, source.stride_y, source.stride_x);
  const Filter filter = filter_at(span, i);
  const int count = min(span.count - i, kLanes);
  const int64_t stride_x = context.result.stride_x;
  for (int64_t c = 0; c < context.problem.channels; ++c) {
    const StridedWindow<Filter> window(context.source + c * source.stride_c, taps, offsets,
                                       context.fill);
    const Bits value = mask_for<Bits>(taps.all_fill) ? context.fill : filter(window);
    Stored* to = row + c * context.result.stride_c + i * stride_x;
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

// Samples spans of an image with `Channels` interleaved channels. `Channels` is 1 for planar
// images.
template <class Filter, int Channels>
class Sampler {
  using Stored = Filter::Pixel::Stored;
  using Windows = InteriorWindows<Filter, Channels>;
  static constexpr bool kHasInteriorPath = sizeof(Stored) <= 4;

 public:
  explicit Sampler(const ImageContext<Filter>& context)
      : context_(context),
        result_is_contiguous_(kHasInteriorPath && context.result.stride_x == Channels),
        planes_(context.problem.channels / Channels),
        bounds_(context.problem.source, result_is_contiguous_) {}

  JITNEY_INLINE void sample(const Span<Filter>& span, Stored* row) const {
    const int full_vectors_end = span.count / kLanes * kLanes;
    int i = 0;
    if (bounds_.contain(span)) {
      sample_interior(span, 0, full_vectors_end, row);
      i = full_vectors_end;
    }
    while (i < span.count) {
      int end = i;
      while (end < full_vectors_end && bounds_.contain(span, end)) end += kLanes;
      if (end > i) {
        sample_interior(span, i, end, row);
        i = end;
        continue;
      }
      BorderTaps<Filter::kTaps> taps;
      if (!taps.resolve(context_.problem, load<I32>(span.x + i), load<I32>(span.y + i))) {
        fill(i, min(span.count - i, kLanes), row);
      } else if (i >= full_vectors_end || !sample_at_border(span, i, taps, row)) {
        sample_strided(context_, span, i, taps, row);
      }
      i += kLanes;
    }
  }

 private:
  __attribute__((noinline)) void sample_interior(const Span<Filter>& span, int begin, int end,
                                                 Stored* row) const {
    if constexpr (kHasInteriorPath) {
      const int64_t stride_y = context_.problem.source.stride_y;
      const int64_t prefetch_offset = span.prefetch_offset;
      const int64_t result_prefetch_offset = 2 * context_.result.stride_y;
      for (int64_t plane = 0; plane < planes_; ++plane) {
        const Stored* from = context_.source + plane * context_.problem.source.stride_c;
        Stored* to = row + plane * context_.result.stride_c;
        for (int64_t i = begin; i < end; i += kLanes) {
          // A slanted path crosses cache lines irregularly, so each vector needs several
          // prefetches.
          constexpr int kPixelsPerPrefetch = sizeof(Stored) * Channels > 8 ? 4 : 8;
          JITNEY_UNROLL
          for (int lane = 0; lane < kLanes; lane += kPixelsPerPrefetch) {
            prefetch(from, prefetch_offset + span.offset[i + lane]);
            prefetch(to, result_prefetch_offset + (i + lane) * Channels);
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

  // Returns false, and writes nothing, if the taps cannot be loaded as whole 32-bit words.
  __attribute__((noinline)) bool sample_at_border(const Span<Filter>& span, int i,
                                                  const BorderTaps<Filter::kTaps>& taps,
                                                  Stored* row) const {
    if constexpr (kHasInteriorPath) {
      BorderPixels<Filter, Channels> pixels;
      if (!bounds_.usable() || !pixels.locate(context_.problem.source, taps)) return false;
      const Filter filter = filter_at(span, i);
      for (int64_t plane = 0; plane < planes_; ++plane) {
        pixels.fetch(context_.source + plane * context_.problem.source.stride_c, taps,
                     context_.fill);
        U32 values[Channels];
        unrolled<Channels>([&](auto c) JITNEY_LAMBDA {
          values[c] = taps.all_fill != 0 ? context_.fill : filter(pixels.template channel<c()>());
        });
        store_interleaved<Stored, Channels>(row + plane * context_.result.stride_c + i * Channels,
                                            values);
      }
    }
    return kHasInteriorPath;
  }

  JITNEY_INLINE void fill(int i, int count, Stored* row) const {
    const auto value = static_cast<Stored>(context_.fill[0]);
    const warp::Images& result = context_.result;
    if (result_is_contiguous_ && count == kLanes) {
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
      for (int64_t c = 0; c < context_.problem.channels; ++c) {
        store(row + c * result.stride_c + x * result.stride_x, value);
      }
    }
  }

  const ImageContext<Filter>& context_;
  bool result_is_contiguous_;
  int64_t planes_;
  Windows::Bounds bounds_;
};

// Warps rows [begin, end), where rows are numbered through the whole batch.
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
    const ImageContext<Filter> context{
        problem, result,
        static_cast<const Stored*>(problem.source.data) + n * problem.source.stride_n, fill};
    const Locator<Filter> locator(problem, problem.maps[n]);
    const Sampler<Filter, Channels> sampler(context);
    Stored* image = static_cast<Stored*>(result.data) + n * result.stride_n;
    for (int64_t x = 0; x < result.width; x += kSpanPixels) {
      const auto count = static_cast<int>(min<int64_t>(kSpanPixels, result.width - x));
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
