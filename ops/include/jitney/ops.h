// jitney's operators, as C++ functions. They go through torch's dispatcher, so autograd and
// tracing see them. All are thread-safe, and throw c10::Error on bad arguments.
// docs/operators.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#define JITNEY_API __attribute__((visibility("default")))

namespace jitney {

// The instruction set in use: "generic", "avx2", "avx512" or "avx512_vnni". The environment
// variable JITNEY_CPU caps it; this throws std::invalid_argument if its value is unknown.
JITNEY_API std::string_view cpu_capability();

// Whether this build has CUDA kernels. Without them, the operators run on a GPU as plain ATen
// operations.
JITNEY_API bool has_cuda_kernels();

// `matrix` maps source (x, y) to destination, and `size` is (height, width).
JITNEY_API at::Tensor warp_perspective(const at::Tensor& image, const at::Tensor& matrix,
                                       at::OptionalIntArrayRef size = std::nullopt,
                                       std::string_view mode = "bilinear",
                                       std::string_view border = "constant", double fill = 0.0,
                                       bool inverse = false);

// One LLTM step. Returns the new (h, c).
JITNEY_API std::tuple<at::Tensor, at::Tensor> lltm(const at::Tensor& input,
                                                   const at::Tensor& weight, const at::Tensor& bias,
                                                   const at::Tensor& h, const at::Tensor& c);

// `input` is [steps, batch, features]. Returns every h, then the last h and c.
JITNEY_API std::tuple<at::Tensor, at::Tensor, at::Tensor> lltm_sequence(const at::Tensor& input,
                                                                        const at::Tensor& weight,
                                                                        const at::Tensor& bias,
                                                                        const at::Tensor& h,
                                                                        const at::Tensor& c);

}  // namespace jitney
