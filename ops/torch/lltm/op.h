// The parts of op.cpp that autograd.cpp also uses.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitney::recurrent {

// Throws unless these are valid arguments of lltm_sequence or, if not `sequence`, of lltm.
void check_arguments(bool sequence, const at::Tensor& input, const at::Tensor& weight,
                     const at::Tensor& bias, const at::Tensor& h, const at::Tensor& c);

// A copy of the last step of `hs`, or of `h` if there are no steps.
at::Tensor last_state(const at::Tensor& hs, const at::Tensor& h);

}  // namespace jitney::recurrent
