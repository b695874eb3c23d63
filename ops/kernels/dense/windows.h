// Walks over the places of a sliding window.
#pragma once

#include "ops/kernels/dense/kernel.h"
#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA::panels {

using dense::Windows;

inline int64_t count_of(const Windows& w) {
  return w.batch * w.height.output_size() * w.width.output_size();
}

// Calls body(image, top, left) for the windows from `first` to `end`.
template <class F>
JITNEY_INLINE void for_windows(const Windows& w, int64_t first, int64_t end, const F& body) {
  const int64_t height = w.height.output_size();
  const int64_t width = w.width.output_size();
  for (int64_t line = first / width; line * width < end; ++line) {
    const float* image = w.input + line / height * w.height.size * w.width.size * w.channels;
    const int64_t top = line % height * w.height.stride - w.height.padding;
    for (int64_t x = max<int64_t>(first - line * width, 0); x < min(end - line * width, width);
         ++x) {
      body(image, top, x * w.width.stride - w.width.padding);
    }
  }
}

JITNEY_INLINE bool within(const WindowAxis& axis, int64_t at) { return at >= 0 && at < axis.size; }

// Whether a window that begins there needs no padding.
JITNEY_INLINE bool holds(const WindowAxis& axis, int64_t begin) {
  return begin >= 0 && begin + (axis.kernel - 1) * axis.dilation < axis.size;
}

}  // namespace jitney::JITNEY_ISA::panels
