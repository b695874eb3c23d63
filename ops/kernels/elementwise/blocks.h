// Elementwise functions on two-dimensional blocks of floats, for other kernels to call.
#pragma once

#include "ops/kernels/elementwise/activation.h"
#include "ops/kernels/isa/simd.h"

namespace jitney::kernels {

// Rows of contiguous floats. A stride of 0 repeats one row.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

template <cpu::Isa>
void activate_rows(const ActivationFunction& function, Rows<const float> from, Rows<float> to,
                   int64_t rows, int64_t columns);
template <>
void activate_rows<JITNEY_ISA::kFloatIsa>(const ActivationFunction&, Rows<const float>, Rows<float>,
                                          int64_t, int64_t);

}  // namespace jitney::kernels

namespace jitney::JITNEY_ISA {

using kernels::Rows;

// to = function(from). The two may be the same memory.
JITNEY_INLINE void activate(const ActivationFunction& function, Rows<const float> from,
                            Rows<float> to, int64_t rows, int64_t columns) {
  kernels::activate_rows<kFloatIsa>(function, from, to, rows, columns);
}

JITNEY_INLINE void activate_in_place(const ActivationFunction& function, Rows<float> block,
                                     int64_t rows, int64_t columns) {
  activate(function, {block.data, block.stride}, block, rows, columns);
}

// Calls body(column, count) for each vector of a row. `count` is below kLanes only for the last.
template <class F>
JITNEY_INLINE void for_vectors(int64_t columns, const F& body) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) body(column, kLanes);
  if (column < columns) body(column, columns - column);
}

// `value` in its first `count` lanes, and `other` in the rest.
JITNEY_INLINE F32 first_lanes(F32 value, int64_t count, F32 other) {
  return count >= kLanes ? value : iota<I32>() < static_cast<int32_t>(count) ? value : other;
}

// The larger lane of each pair, or NaN if either is one.
JITNEY_INLINE F32 max_or_nan(F32 a, F32 b) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  return bits_as<F32>(bits_as<I32>(max(a, b)) | (b != b));
}

}  // namespace jitney::JITNEY_ISA
