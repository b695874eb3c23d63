// An operator library of your own: the warp of PyTorch's custom operator tutorial, which always
// returns 8 x 8 pixels. It calls jitney where the tutorial calls OpenCV, and so has a gradient too.
#include <jitney/ops.h>
#include <torch/library.h>

namespace {

at::Tensor warp_perspective(const at::Tensor& image, const at::Tensor& warp) {
  return jitney::warp_perspective(image, warp, at::IntArrayRef{8, 8});
}

}  // namespace

TORCH_LIBRARY(my_ops, m) { m.def("warp_perspective", &warp_perspective); }
