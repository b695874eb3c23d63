// Checks the LLTM's arguments, allocates its results and calls the kernels.
// _lltm_forward and _lltm_backward take an input of [batch, features] as a single step.
#include "ops/torch/lltm/op.h"

#include <torch/library.h>

#include <cstring>

#include "jitney/ops.h"
#include "ops/kernels/recurrent/lltm.h"
#include "ops/torch/adapter.h"
#include "ops/torch/implementation.h"
#include "ops/torch/lltm/device.h"

namespace jitney {
namespace recurrent {

using at::Tensor;

namespace {

// Also converts to the compute dtype.
Tensor to_contiguous(const Tensor& tensor) {
  return as_dtype(tensor, compute_dtype(tensor)).contiguous();
}

// A contiguous copy in the compute dtype, which a kernel may update.
Tensor working_copy(const Tensor& tensor) {
  Tensor copy = empty_on(tensor, tensor.sym_sizes(), compute_dtype(tensor));
  if (tensor.is_meta()) return copy;
  if (!tensor.is_cpu()) return copy.copy_(tensor);
  if (copy.numel() > 0) {
    std::memcpy(copy.mutable_data_ptr(), to_contiguous(tensor).const_data_ptr(), copy.nbytes());
  }
  return copy;
}

// The input's shape with another last dimension.
c10::SymDimVector with_last_dimension(const Tensor& input, c10::SymInt size) {
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = std::move(size);
  return sizes;
}

// Owns the tensors that a Problem points into.
struct Inputs {
  Tensor input, weight, h;

  Inputs(const Tensor& any_input, const Tensor& any_weight, const Tensor& any_h)
      : input(any_input.stride(-1) == 1 ? as_dtype(any_input, compute_dtype(any_input))
                                        : any_input),
        weight(to_contiguous(any_weight)),
        h(to_contiguous(any_h)) {
    if (input.stride(-1) != 1) input = to_contiguous(input);
  }

  // Calls body(Problem<T>, T{}), where T is float or double.
  template <class F>
  void with_problem(const F& body) const {
    if (h.scalar_type() == at::kDouble) return body(problem<double>(), double{});
    body(problem<float>(), float{});
  }

 private:
  template <class T>
  [[nodiscard]] Problem<T> problem() const {
    return {.steps = input.dim() == 3 ? input.size(0) : 1,
            .batch = h.size(0),
            .features = input.size(-1),
            .state = h.size(1),
            .input = input.const_data_ptr<T>(),
            .input_stride_t = input.stride(0),
            .input_stride_b = input.stride(-2),
            .weight = weight.const_data_ptr<T>(),
            .h = h.const_data_ptr<T>()};
  }
};

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0 ? tensor.mutable_data_ptr<T>() : nullptr;
}

// Returns every h, the last c and, if `save`, what the backward pass needs.
std::tuple<Tensor, Tensor, Tensor> run_forward(const Tensor& input, const Tensor& weight,
                                               const Tensor& bias, const Tensor& h, const Tensor& c,
                                               bool save) {
  const at::ScalarType compute_type = compute_dtype(input);
  const Tensor hs = empty_on(input, with_last_dimension(input, h.sym_size(1)), compute_type);
  const Tensor last_c = working_copy(c);
  Tensor saved;
  if (save) {
    saved = empty_on(input, with_last_dimension(input, kSavedParts * h.sym_size(1)), compute_type);
  }
  const bool has_work = !input.is_meta() && hs.numel() > 0;
  if (has_work && implementation_for(input) != Implementation::cpu) {
    const NoAutocast in_full_precision;
    forward_on_device({to_contiguous(input), to_contiguous(weight), to_contiguous(h)},
                      to_contiguous(bias), last_c, hs, saved);
  } else if (has_work) {
    const Tensor contiguous_bias = to_contiguous(bias);
    Inputs(input, weight, h).with_problem([&]<class T>(const Problem<T>& problem, T) {
      run_kernel<Forward>(problem, ForwardArrays<T>{.bias = contiguous_bias.const_data_ptr<T>(),
                                                    .c = last_c.mutable_data_ptr<T>(),
                                                    .hs = hs.mutable_data_ptr<T>(),
                                                    .saved = data_or_null<T>(saved)});
    });
  }
  return {as_dtype(hs, input.scalar_type()), as_dtype(last_c, input.scalar_type()), saved};
}

std::tuple<Tensor, Tensor> cell(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                const Tensor& h, const Tensor& c) {
  check_arguments(false, input, weight, bias, h, c);
  auto [next_h, next_c, unused] = run_forward(input, weight, bias, h, c, false);
  return {std::move(next_h), std::move(next_c)};
}

std::tuple<Tensor, Tensor, Tensor> sequence(const Tensor& input, const Tensor& weight,
                                            const Tensor& bias, const Tensor& h, const Tensor& c) {
  check_arguments(true, input, weight, bias, h, c);
  auto [hs, last_c, unused] = run_forward(input, weight, bias, h, c, false);
  return {hs, last_state(hs, h), std::move(last_c)};
}

std::tuple<Tensor, Tensor, Tensor> forward_for_training(const Tensor& input, const Tensor& weight,
                                                        const Tensor& bias, const Tensor& h,
                                                        const Tensor& c) {
  check_arguments(input.dim() != 2, input, weight, bias, h, c);
  return run_forward(input, weight, bias, h, c, true);
}

// An absent incoming gradient counts as zero. A gradient that is not requested is returned empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(
    const std::optional<Tensor>& grad_hs, const std::optional<Tensor>& grad_h,
    const std::optional<Tensor>& grad_c, const Tensor& input, const Tensor& weight, const Tensor& h,
    const Tensor& hs, const Tensor& saved, bool for_input, bool for_weight) {
  const at::ScalarType compute_type = compute_dtype(input);
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK(weight.dim() == 2, "_lltm_backward: weight has shape ", weight.sym_sizes(),
              ", expected [3 * state, state + features]");
  const Tensor grad_bias = empty_on(input, {weight.sym_size(0)}, compute_type);
  check_arguments(input.dim() != 2, input, weight, as_dtype(grad_bias, dtype), h, h);
  // Returns whether the tensor is present, and throws if it does not match the forward pass.
  const auto check_optional = [&](const std::optional<Tensor>& tensor, c10::SymIntArrayRef sizes) {
    if (!tensor || !tensor->defined()) return false;
    TORCH_CHECK(tensor->sym_sizes() == sizes && compute_dtype(*tensor) == compute_type &&
                    tensor->device() == input.device(),
                "_lltm_backward: a ", dtype_name(*tensor), " tensor of shape ", tensor->sym_sizes(),
                " does not belong to this forward pass; expected shape ", sizes);
    return true;
  };
  const auto state_gradient = [&](const std::optional<Tensor>& tensor) {
    return check_optional(tensor, h.sym_sizes()) ? working_copy(*tensor)
                                                 : empty_on(h, h.sym_sizes(), compute_type).zero_();
  };
  TORCH_CHECK(check_optional(hs, with_last_dimension(input, h.sym_size(1))) &&
                  check_optional(saved, with_last_dimension(input, kSavedParts * h.sym_size(1))),
              "_lltm_backward: hs or saved is undefined; pass the results of _lltm_forward");
  const Tensor incoming =
      check_optional(grad_hs, hs.sym_sizes()) ? to_contiguous(*grad_hs) : Tensor();
  const Tensor grad_h0 = state_gradient(grad_h);
  const Tensor grad_c0 = state_gradient(grad_c);
  const c10::SymInt none[] = {0};
  const Tensor grad_input = empty_on(input, for_input ? input.sym_sizes() : none, compute_type);
  const Tensor grad_weight = empty_on(input, for_weight ? weight.sym_sizes() : none, compute_type);
  if (input.is_meta() || hs.numel() == 0) {
    for (const Tensor& gradient : {grad_input, grad_weight, grad_bias}) gradient.zero_();
  } else if (implementation_for(input) != Implementation::cpu) {
    const NoAutocast in_full_precision;
    backward_on_device({to_contiguous(input), to_contiguous(weight), to_contiguous(h)},
                       to_contiguous(hs), to_contiguous(saved),
                       {incoming, grad_h0, grad_c0, grad_input, grad_weight, grad_bias});
  } else {
    const Tensor contiguous_hs = to_contiguous(hs);
    const Tensor contiguous_saved = to_contiguous(saved);
    Inputs(input, weight, h).with_problem([&]<class T>(const Problem<T>& problem, T) {
      run_kernel<Backward>(
          problem,
          BackwardArrays<T>{.hs = contiguous_hs.const_data_ptr<T>(),
                            .saved = contiguous_saved.const_data_ptr<T>(),
                            .grad_hs = incoming.defined() ? incoming.const_data_ptr<T>() : nullptr,
                            .grad_h = grad_h0.mutable_data_ptr<T>(),
                            .grad_c = grad_c0.mutable_data_ptr<T>(),
                            .grad_input = data_or_null<T>(grad_input),
                            .grad_weight = data_or_null<T>(grad_weight),
                            .grad_bias = grad_bias.mutable_data_ptr<T>()});
    });
  }
  return {as_dtype(grad_input, dtype), as_dtype(grad_weight, dtype), as_dtype(grad_bias, dtype),
          as_dtype(grad_h0, dtype), as_dtype(grad_c0, dtype)};
}

void register_operators(torch::Library& m) {
  m.impl("lltm", TORCH_FN(cell));
  m.impl("lltm_sequence", TORCH_FN(sequence));
  m.impl("_lltm_forward", TORCH_FN(forward_for_training));
  m.impl("_lltm_backward", TORCH_FN(backward));
}

JITNEY_REGISTER_FOR_ALL_DEVICES(register_operators)

}  // namespace

void check_arguments(bool sequence, const Tensor& input, const Tensor& weight, const Tensor& bias,
                     const Tensor& h, const Tensor& c) {
  const char* op = sequence ? "lltm_sequence" : "lltm";
  check_same_device(op, input, {&weight, &bias, &h, &c});
  TORCH_CHECK(input.dim() == (sequence ? 3 : 2), op, ": input has shape ", input.sym_sizes(),
              sequence ? ", expected [steps, batch, features]; lltm takes a single step"
                       : ", expected [batch, features]; lltm_sequence takes many steps");
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16,
      op, ": input has dtype ", dtype_name(input),
      "; convert it to float32, float64, float16 or bfloat16");
  for (const auto& [name, tensor] :
       {std::pair{"weight", &weight}, {"bias", &bias}, {"h", &h}, {"c", &c}}) {
    TORCH_CHECK(tensor->scalar_type() == dtype, op, ": ", name, " has dtype ", dtype_name(*tensor),
                " and input has ", dtype_name(input), "; convert them to one dtype");
  }
  TORCH_CHECK(h.dim() == 2 && h.sym_size(0) == input.sym_size(-2), op, ": h has shape ",
              h.sym_sizes(), ", expected [", input.sym_size(-2), ", state] for input of shape ",
              input.sym_sizes());
  TORCH_CHECK(c.sym_sizes() == h.sym_sizes(), op, ": c has shape ", c.sym_sizes(),
              ", expected that of h, ", h.sym_sizes());
  const c10::SymInt gates = 3 * h.sym_size(1);
  const c10::SymInt k_size = h.sym_size(1) + input.sym_size(-1);
  TORCH_CHECK(weight.dim() == 2 && weight.sym_size(0) == gates && weight.sym_size(1) == k_size, op,
              ": weight has shape ", weight.sym_sizes(), ", expected [", gates, ", ", k_size,
              "], which is [3 * state, state + features]");
  TORCH_CHECK(
      (bias.dim() == 1 || (bias.dim() == 2 && bias.sym_size(0) == 1)) && bias.sym_size(-1) == gates,
      op, ": bias has shape ", bias.sym_sizes(), ", expected [", gates, "] or [1, ", gates, "]");
}

Tensor last_state(const Tensor& hs, const Tensor& h) {
  return (hs.sym_size(0) == 0 ? h : hs.select(0, -1)).clone(at::MemoryFormat::Contiguous);
}

}  // namespace recurrent

std::tuple<at::Tensor, at::Tensor> lltm(const at::Tensor& input, const at::Tensor& weight,
                                        const at::Tensor& bias, const at::Tensor& h,
                                        const at::Tensor& c) {
  static const auto op = find_operator<decltype(lltm)>("jitney::lltm");
  return op.call(input, weight, bias, h, c);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lltm_sequence(const at::Tensor& input,
                                                             const at::Tensor& weight,
                                                             const at::Tensor& bias,
                                                             const at::Tensor& h,
                                                             const at::Tensor& c) {
  static const auto op = find_operator<decltype(lltm_sequence)>("jitney::lltm_sequence");
  return op.call(input, weight, bias, h, c);
}

}  // namespace jitney
