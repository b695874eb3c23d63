// Pooling and resizing of channels-last images: each output pixel combines a box of input pixels.
#pragma once

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::kernels {

struct Resample {
  enum class Mode : uint8_t {
    maximum,   // A NaN wins.
    average,   // The sum, over the product of the axes' divisors.
    weighted,  // Each input is weighted by the product of its taps' weights.
  };

  struct Tap {
    int64_t index;
    float weight;
  };
  // The taps of one output position along one axis. There is at least one.
  struct Window {
    int64_t first_tap, end_tap;
    float divisor;
  };
  struct Axis {
    int64_t output_size;
    const Window* windows;
    const Tap* taps;
  };

  struct Problem {
    Mode mode;
    int64_t batch, channels;
    Axis depth, height, width;
    ImageStrides input_strides, output_strides;
    const float* input;
    float* output;
  };

  template <cpu::Isa>
  static void run(const Problem& problem, const cpu::Executor& executor);
};

}  // namespace jitney::kernels
