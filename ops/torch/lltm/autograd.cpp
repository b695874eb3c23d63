// The LLTM's gradient, and its behaviour under autocast.
#include "ops/torch/autograd.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "jitney/ops.h"
#include "ops/torch/adapter.h"
#include "ops/torch/lltm/op.h"

namespace jitney::recurrent {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Returns (h, c) for a single step and (hs, h, c) for a sequence.
struct Lltm : torch::autograd::Function<Lltm> {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                               const Tensor& bias, const Tensor& h, const Tensor& c) {
    static const auto op = find_operator<decltype(lltm_sequence)>("jitney::_lltm_forward");
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [hs, last_c, saved] = op.call(input, weight, bias, h, c);
    context->set_materialize_grads(false);
    context->saved_data["bias_is_row"] = bias.dim() == 2;
    // A single step's gradient needs only the shape of hs. Saving h instead lets users modify the
    // returned state in place.
    const bool single = input.dim() == 2;
    context->save_for_backward({input, weight, h, single ? h : hs, saved});
    if (single) return {hs, last_c};
    return {hs, last_state(hs, h), last_c};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    using OptionalTensor = const std::optional<Tensor>&;
    static const auto op = find_operator<std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>(
        OptionalTensor, OptionalTensor, OptionalTensor, const Tensor&, const Tensor&, const Tensor&,
        const Tensor&, const Tensor&, bool, bool)>("jitney::_lltm_backward");
    const auto incoming = [&](size_t from_end) -> std::optional<Tensor> {
      if (from_end > gradients.size() || !gradients[gradients.size() - from_end].defined())
        return {};
      return gradients[gradients.size() - from_end];
    };
    const variable_list saved = context->get_saved_variables();
    const bool for_input = context->needs_input_grad(0);
    const bool for_weight = context->needs_input_grad(1);
    auto [input, weight, bias, h, c] =
        op.call(incoming(3), incoming(2), incoming(1), saved[0], saved[1], saved[2], saved[3],
                saved[4], for_input, for_weight);
    return {for_input ? input : Tensor(), for_weight ? weight : Tensor(),
            context->saved_data["bias_is_row"].toBool() ? bias.unsqueeze(0) : bias, h, c};
  }
};

template <auto Op>
constexpr bool kIsSequence = std::is_same_v<decltype(Op), decltype(&lltm_sequence)>;

template <auto Op>
auto with_autograd(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& h,
                   const Tensor& c) -> decltype(Op(input, weight, bias, h, c)) {
  if (!needs_autograd(input, weight, bias, h, c)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return Op(input, weight, bias, h, c);
  }
  check_arguments(kIsSequence<Op>, input, weight, bias, h, c);
  const variable_list results = Lltm::apply(input, weight, bias, h, c);
  if constexpr (kIsSequence<Op>) {
    return {results[0], results[1], results[2]};
  } else {
    return {results[0], results[1]};
  }
}

// c accumulates over every step, which is inaccurate in 16 bits, so autocast runs the LLTM in
// float32.
template <auto Op>
auto with_autocast(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& h,
                   const Tensor& c) -> decltype(Op(input, weight, bias, h, c)) {
  const NoAutocast no_autocast;
  return Op(widen_to_float32(input), widen_to_float32(weight), widen_to_float32(bias),
            widen_to_float32(h), widen_to_float32(c));
}

TORCH_LIBRARY_IMPL(jitney, Autograd, m) {
  m.impl("lltm", TORCH_FN(with_autograd<lltm>));
  m.impl("lltm_sequence", TORCH_FN(with_autograd<lltm_sequence>));
  m.impl("_lltm_forward", torch::autograd::autogradNotImplementedFallback());
  m.impl("_lltm_backward", torch::autograd::autogradNotImplementedFallback());
}

void register_autocast(torch::Library& m) {
  m.impl("lltm", TORCH_FN(with_autocast<lltm>));
  m.impl("lltm_sequence", TORCH_FN(with_autocast<lltm_sequence>));
}

TORCH_LIBRARY_IMPL(jitney, AutocastCPU, m) { register_autocast(m); }
TORCH_LIBRARY_IMPL(jitney, AutocastCUDA, m) { register_autocast(m); }

}  // namespace
}  // namespace jitney::recurrent
