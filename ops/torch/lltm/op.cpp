// Checks the LLTM's arguments, allocates its results and calls the kernels.
// The kernels' operators take an input of [batch, features] as a single step.
#include "ops/torch/lltm/op.h"

#include <torch/library.h>

#include <cstring>

#include "jitney/ops.h"
#include "ops/kernels/recurrent/lltm.h"
#include "ops/torch/adapter.h"
#include "ops/torch/lltm/device.h"
#include "ops/torch/route.h"

namespace jitney {
namespace recurrent {

using at::Tensor;

namespace {

// 16-bit tensors are computed in float32.
at::ScalarType real_type(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

Tensor dense(const Tensor& tensor) { return as_dtype(tensor, real_type(tensor)).contiguous(); }

// A dense copy that a kernel may update.
Tensor working_copy(const Tensor& tensor) {
  Tensor copy = empty_on(tensor, tensor.sym_sizes(), real_type(tensor));
  if (tensor.is_meta()) return copy;
  if (!tensor.is_cpu()) return copy.copy_(tensor);
  if (copy.numel() > 0) {
    std::memcpy(copy.mutable_data_ptr(), dense(tensor).const_data_ptr(), copy.nbytes());
  }
  return copy;
}

// The input's shape with another last dimension.
c10::SymDimVector per_row(const Tensor& input, c10::SymInt size) {
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = std::move(size);
  return sizes;
}

// Keeps the tensors that a Problem points into.
struct Inputs {
  Tensor input, weight, h;

  Inputs(const Tensor& any_input, const Tensor& any_weight, const Tensor& any_h)
      : input(any_input.stride(-1) == 1 ? as_dtype(any_input, real_type(any_input)) : any_input),
        weight(dense(any_weight)),
        h(dense(any_h)) {
    if (input.stride(-1) != 1) input = dense(input);
  }

  // Calls body(problem) with the Problem of the right type.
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
  const at::ScalarType real = real_type(input);
  const Tensor hs = empty_on(input, per_row(input, h.sym_size(1)), real);
  const Tensor last_c = working_copy(c);
  Tensor saved;
  if (save) saved = empty_on(input, per_row(input, kSavedParts * h.sym_size(1)), real);
  const bool has_work = !input.is_meta() && hs.numel() > 0;
  if (has_work && route_for(input) != Route::cpu) {
    const NoAutocast in_full_precision;
    forward_on_device({dense(input), dense(weight), dense(h)}, dense(bias), last_c, hs, saved);
  } else if (has_work) {
    const Tensor dense_bias = dense(bias);
    Inputs(input, weight, h).with_problem([&]<class T>(const Problem<T>& problem, T) {
      run_kernel<Forward>(problem, ForwardArrays<T>{.bias = dense_bias.const_data_ptr<T>(),
                                                    .c = last_c.mutable_data_ptr<T>(),
                                                    .hs = hs.mutable_data_ptr<T>(),
                                                    .saved = data_or_null<T>(saved)});
    });
  }
  return {as_dtype(hs, input.scalar_type()), as_dtype(last_c, input.scalar_type()), saved};
}

std::tuple<Tensor, Tensor> cell(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                const Tensor& h, const Tensor& c) {
  check(false, input, weight, bias, h, c);
  auto [next_h, next_c, unused] = run_forward(input, weight, bias, h, c, false);
  return {std::move(next_h), std::move(next_c)};
}

std::tuple<Tensor, Tensor, Tensor> sequence(const Tensor& input, const Tensor& weight,
                                            const Tensor& bias, const Tensor& h, const Tensor& c) {
  check(true, input, weight, bias, h, c);
  auto [hs, last_c, unused] = run_forward(input, weight, bias, h, c, false);
  return {hs, last_state(hs, h), std::move(last_c)};
}

std::tuple<Tensor, Tensor, Tensor> forward_for_training(const Tensor& input, const Tensor& weight,
                                                        const Tensor& bias, const Tensor& h,
                                                        const Tensor& c) {
  check(input.dim() != 2, input, weight, bias, h, c);
  return run_forward(input, weight, bias, h, c, true);
}

// An absent incoming gradient is zero. One that is not asked for comes back with no elements.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(
    const std::optional<Tensor>& grad_hs, const std::optional<Tensor>& grad_h,
    const std::optional<Tensor>& grad_c, const Tensor& input, const Tensor& weight, const Tensor& h,
    const Tensor& hs, const Tensor& saved, bool for_input, bool for_weight) {
  const at::ScalarType real = real_type(input);
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK(weight.dim() == 2, "_lltm_backward: weight has shape ", weight.sym_sizes());
  const Tensor of_bias = empty_on(input, {weight.sym_size(0)}, real);
  check(input.dim() != 2, input, weight, as_dtype(of_bias, dtype), h, h);
  const auto given = [&](const std::optional<Tensor>& tensor, c10::SymIntArrayRef sizes) {
    if (!tensor || !tensor->defined()) return false;
    TORCH_CHECK(tensor->sym_sizes() == sizes && real_type(*tensor) == real &&
                    tensor->device() == input.device(),
                "_lltm_backward: a ", dtype_name(*tensor), " tensor of shape ", tensor->sym_sizes(),
                " does not belong to this forward pass; expected shape ", sizes);
    return true;
  };
  const auto state_gradient = [&](const std::optional<Tensor>& tensor) {
    return given(tensor, h.sym_sizes()) ? working_copy(*tensor)
                                        : empty_on(h, h.sym_sizes(), real).zero_();
  };
  TORCH_CHECK(given(hs, per_row(input, h.sym_size(1))) &&
              given(saved, per_row(input, kSavedParts * h.sym_size(1))));
  const Tensor incoming = given(grad_hs, hs.sym_sizes()) ? dense(*grad_hs) : Tensor();
  const Tensor of_h = state_gradient(grad_h);
  const Tensor of_c = state_gradient(grad_c);
  const c10::SymInt none[] = {0};
  const Tensor of_input = empty_on(input, for_input ? input.sym_sizes() : none, real);
  const Tensor of_weight = empty_on(input, for_weight ? weight.sym_sizes() : none, real);
  if (input.is_meta() || hs.numel() == 0) {
    for (const Tensor& gradient : {of_input, of_weight, of_bias}) gradient.zero_();
  } else if (route_for(input) != Route::cpu) {
    const NoAutocast in_full_precision;
    backward_on_device({dense(input), dense(weight), dense(h)}, dense(hs), dense(saved),
                       {incoming, of_h, of_c, of_input, of_weight, of_bias});
  } else {
    const Tensor dense_hs = dense(hs);
    const Tensor dense_saved = dense(saved);
    Inputs(input, weight, h).with_problem([&]<class T>(const Problem<T>& problem, T) {
      run_kernel<Backward>(
          problem,
          BackwardArrays<T>{.hs = dense_hs.const_data_ptr<T>(),
                            .saved = dense_saved.const_data_ptr<T>(),
                            .grad_hs = incoming.defined() ? incoming.const_data_ptr<T>() : nullptr,
                            .grad_h = of_h.mutable_data_ptr<T>(),
                            .grad_c = of_c.mutable_data_ptr<T>(),
                            .grad_input = data_or_null<T>(of_input),
                            .grad_weight = data_or_null<T>(of_weight),
                            .grad_bias = of_bias.mutable_data_ptr<T>()});
    });
  }
  return {as_dtype(of_input, dtype), as_dtype(of_weight, dtype), as_dtype(of_bias, dtype),
          as_dtype(of_h, dtype), as_dtype(of_c, dtype)};
}

void implement(torch::Library& m) {
  m.impl("lltm", TORCH_FN(cell));
  m.impl("lltm_sequence", TORCH_FN(sequence));
  m.impl("_lltm_forward", TORCH_FN(forward_for_training));
  m.impl("_lltm_backward", TORCH_FN(backward));
}

TORCH_LIBRARY_IMPL(jitney, CompositeExplicitAutograd, m) { implement(m); }
TORCH_LIBRARY_IMPL(jitney, CPU, m) { implement(m); }
TORCH_LIBRARY_IMPL(jitney, Meta, m) { implement(m); }

}  // namespace

void check(bool sequence, const Tensor& input, const Tensor& weight, const Tensor& bias,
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
  const c10::SymInt depth = h.sym_size(1) + input.sym_size(-1);
  TORCH_CHECK(weight.dim() == 2 && weight.sym_size(0) == gates && weight.sym_size(1) == depth, op,
              ": weight has shape ", weight.sym_sizes(), ", expected [", gates, ", ", depth,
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
