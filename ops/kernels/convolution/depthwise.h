// A convolution with one filter for each channel, on channels-last images.
#pragma once

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/gemm/gemm.h"

namespace jitney::kernels {

struct Depthwise {
  static constexpr int64_t kMaxTaps = 1024;

  struct Problem {
    int64_t batch, channels;
    WindowAxis height, width;
    ImageStrides input_strides, output_strides;
    const float* weights;  // [height.kernel][width.kernel][channels, up to a whole vector]
    const float* input;
    float* output;
    Epilogue epilogue;
  };

  template <cpu::Isa>
  static void run(const Problem& problem, const cpu::Executor& executor);
};

}  // namespace jitney::kernels
