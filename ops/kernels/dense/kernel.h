// Float layers on weights that were packed when the model was loaded. BLAS and oneDNN pack them
// anew on each call, which for few rows takes longer than the products.
//
// Packed weights are [panels][K][panel_width()], with zeros past the last output.
#pragma once

#include <cstdint>

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/elementwise/float_epilogue.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::dense {

constexpr int64_t panel_width(cpu::Isa isa) {
  return isa >= cpu::Isa::avx512 ? 64 : isa == cpu::Isa::avx2 ? 16 : 8;
}

constexpr int64_t vector_width(cpu::Isa isa) {
  return isa >= cpu::Isa::avx512 ? 16 : isa == cpu::Isa::avx2 ? 8 : 4;
}

// In all of these problems, arrays are contiguous and every size is at least 1.
struct Linear {
  int64_t rows, k_size;
  const float* input;  // [rows, K]
  const float* weights;
};

struct Windows {
  int64_t batch, channels;
  WindowAxis height, width;
  const float* input;  // [batch, height.size, width.size, channels]
};

// Winograd's F(4x4, 3x3) interpolates at 0, ±kNear, ±kFar and infinity. These round several times
// less than the usual ±1 and ±2.
constexpr float kNear = 0.625F, kFar = 1.5F;
constexpr int64_t kPoints = 6;

struct Convolution {
  Windows windows;
  const float* weights;  // K runs over [height.kernel][width.kernel][channels].
  // Optional, for a 3x3 kernel with strides and dilations of 1: one packed matrix, with K equal
  // to `channels`, for each of Winograd's 6x6 points.
  const float* transformed;
};

// Both the channels and the outputs are a multiple of `groups`.
struct GroupedConvolution {
  Windows windows;
  int64_t groups;
  // [groups][vectors][height.kernel][width.kernel][a group's channels][vector_width()]. Where each
  // group has one channel and one output, the vectors run over all outputs instead.
  const float* weights;
};

struct Multiply {
  template <cpu::Isa>
  static void run(const Linear&, const FloatEpilogue&, const cpu::Executor&);
  template <cpu::Isa>
  static void run(const Convolution&, const FloatEpilogue&, const cpu::Executor&);
  template <cpu::Isa>
  static void run(const GroupedConvolution&, const FloatEpilogue&, const cpu::Executor&);
};

// [batch, heads, rows, columns], where a row is contiguous.
template <class T>
struct Heads {
  T* data;
  int64_t sample_stride, head_stride, row_stride;
};

struct Attention {
  int64_t batch, heads, queries, keys, head_size;
  int64_t heads_per_key;  // So many heads of the query share one of the key and the value.
  float scale;
  bool causal;  // Query i sees the keys up to i.
  Heads<const float> query, key, value;
  Heads<const float> mask;  // [batch, heads, queries, keys]. Its data may be null.
  Heads<float> output;
};

// The output is of use only if it is all `finite`. It is not where a query sees no key.
struct Attend {
  template <cpu::Isa>
  static void run(const Attention&, bool* finite, const cpu::Executor&);
};

// Each window must cover some of the input. A NaN wins.
struct MaxPool {
  template <cpu::Isa>
  static void run(const Windows&, float* output, const cpu::Executor&);
};

}  // namespace jitney::dense
