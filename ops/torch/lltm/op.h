// What the LLTM's gradient needs from its operators.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitney::recurrent {

// Throws unless these are valid arguments of lltm_sequence or, if not `sequence`, of lltm.
void check(bool sequence, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
           const at::Tensor& h, const at::Tensor& c);

// A new tensor with the last of `hs`, or with `h` where there were no steps.
at::Tensor last_state(const at::Tensor& hs, const at::Tensor& h);

}  // namespace jitney::recurrent
