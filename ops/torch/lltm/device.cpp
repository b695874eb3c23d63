#include "ops/torch/lltm/device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sum.h>

#include "ops/kernels/cuda/lltm.h"
#include "ops/torch/implementation.h"

namespace jitney::recurrent {
namespace {

using at::Tensor;

// Above this many multiply-adds per step, cuBLAS is fast enough to repay its extra launches.
constexpr int64_t kMaxFusedStepWork = int64_t{1} << 26;

Tensor with_step_axis(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor.unsqueeze(0) : tensor;
}

template <class F>
void with_type(const Tensor& tensor, const F& body) {
  tensor.scalar_type() == at::kDouble ? body(double{}) : body(float{});
}

template <class T>
T* mutable_data(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<T>() : nullptr;
}

template <class T>
const T* const_data(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

bool runs_in_one_launch(const Tensor& h) {
  return implementation_for(h) == Implementation::cuda &&
         h.size(1) <= cuda::LltmSteps<float>::kMaxState &&
         3 * h.numel() * h.size(1) <= kMaxFusedStepWork;
}

template <class T>
cuda::LltmGates<T> gates_kernel(const Tensor& z, const Tensor& c, const Tensor& h,
                                const Tensor& saved) {
  return {c.size(1), const_data<T>(z), mutable_data<T>(c), mutable_data<T>(h),
          mutable_data<T>(saved)};
}

template <class T>
cuda::LltmSteps<T> steps_arguments(const Tensor& z, const Tensor& matrix) {
  return {z.size(0),
          z.size(1),
          {const_data<T>(matrix), matrix.stride(0), static_cast<int>(matrix.size(0)),
           static_cast<int>(matrix.size(1))}};
}

void apply_gates(const Tensor& z, const Tensor& c, const Tensor& h, const Tensor& saved) {
  if (implementation_for(z) == Implementation::cuda) {
    return with_type(
        z, [&]<class T>(T) { run_cuda_kernel(z, c.numel(), gates_kernel<T>(z, c, h, saved)); });
  }
  const auto parts = z.chunk(3, 1);
  const Tensor input = parts[0].sigmoid();
  const Tensor output = parts[1].sigmoid();
  const Tensor candidate = at::elu(parts[2]);
  const Tensor tanh_c = c.addcmul_(candidate, input).tanh();
  h.copy_(tanh_c * output);
  if (saved.defined()) saved.copy_(at::cat({input, output, candidate, tanh_c}, 1));
}

template <class T>
cuda::LltmGateGradients<T> gate_gradients_kernel(const Tensor& saved, const Tensor& grad_hs,
                                                 const Gradients& grads, const Tensor& grad_z) {
  return {grads.c.size(1),          const_data<T>(saved),     const_data<T>(grad_hs),
          mutable_data<T>(grads.h), mutable_data<T>(grads.c), mutable_data<T>(grad_z)};
}

void backward_through_gates(const Tensor& saved, const Tensor& grad_hs, const Gradients& grads,
                            const Tensor& grad_z) {
  if (implementation_for(saved) == Implementation::cuda) {
    return with_type(saved, [&]<class T>(T) {
      run_cuda_kernel(saved, grads.c.numel(),
                      gate_gradients_kernel<T>(saved, grad_hs, grads, grad_z));
    });
  }
  if (grad_hs.defined()) grads.h.add_(grad_hs);
  const auto saved_parts = saved.chunk(4, 1);
  const auto& [input, output, candidate, tanh_c] =
      std::tie(saved_parts[0], saved_parts[1], saved_parts[2], saved_parts[3]);
  grads.c.add_(grads.h * output * (1 - tanh_c * tanh_c));
  grad_z.copy_(
      at::cat({grads.c * candidate * input * (1 - input), grads.h * tanh_c * output * (1 - output),
               grads.c * input * (candidate.clamp_max(0) + 1)},
              1));
}

Tensor at_step(const Tensor& optional, int64_t t) {
  return optional.defined() ? with_step_axis(optional)[t] : optional;
}

}  // namespace

void forward_on_device(const Operands& operands, const Tensor& bias, const Tensor& c,
                       const Tensor& hs, const Tensor& saved) {
  const int64_t batch = c.size(0);
  const int64_t state = c.size(1);
  if (implementation_for(c) == Implementation::cuda && hs.numel() == c.numel() &&
      batch * operands.weight.numel() <= kMaxFusedStepWork) {
    return with_type(c, [&]<class T>(T) {
      const cuda::LltmCell<T> cell{gates_kernel<T>({}, c, hs, saved), batch,
                                   operands.input.size(-1),           const_data<T>(operands.input),
                                   const_data<T>(operands.weight),    const_data<T>(bias),
                                   const_data<T>(operands.h)};
      run_cuda_kernel(c, cell.blocks(), cell);
    });
  }
  const Tensor recurrent_weight_t = operands.weight.slice(1, 0, state).t();
  // One matrix product gives the input's contribution to every step.
  const Tensor z =
      at::linear(with_step_axis(operands.input), operands.weight.slice(1, state), bias.flatten())
          .contiguous();
  if (runs_in_one_launch(c)) {
    const Tensor matrix = recurrent_weight_t.contiguous();
    return with_type(c, [&]<class T>(T) {
      run_cuda_kernel(
          c, batch,
          cuda::LltmForwardSteps<T>{steps_arguments<T>(z, matrix), gates_kernel<T>(z, c, hs, saved),
                                    const_data<T>(operands.h)});
    });
  }
  Tensor h = operands.h;
  for (int64_t t = 0; t < z.size(0); ++t) {
    const Tensor step_z = z[t].addmm_(h, recurrent_weight_t);
    h = at_step(hs, t);
    apply_gates(step_z, c, h, at_step(saved, t));
  }
}

void backward_on_device(const Operands& operands, const Tensor& hs, const Tensor& saved,
                        const Gradients& grads) {
  const Tensor input = with_step_axis(operands.input);
  const int64_t state = operands.h.size(1);
  const Tensor recurrent_weight = operands.weight.slice(1, 0, state);
  const Tensor grad_z = at::empty({input.size(0), input.size(1), 3 * state}, input.options());
  if (runs_in_one_launch(grads.h)) {
    with_type(grad_z, [&]<class T>(T) {
      run_cuda_kernel(
          grad_z, input.size(1),
          cuda::LltmBackwardSteps<T>{steps_arguments<T>(grad_z, recurrent_weight),
                                     gate_gradients_kernel<T>(saved, grads.hs, grads, grad_z)});
    });
  } else {
    for (int64_t t = input.size(0) - 1; t >= 0; --t) {
      backward_through_gates(at_step(saved, t), at_step(grads.hs, t), grads, grad_z[t]);
      grads.h.addmm_(grad_z[t], recurrent_weight, /*beta=*/0);
    }
  }
  const Tensor rows = grad_z.flatten(0, 1);
  Tensor grad_bias = grads.bias;  // sum_out takes a mutable reference.
  at::sum_out(grad_bias, rows, 0);
  if (grads.input.numel() > 0) {
    grads.input.flatten(0, -2).addmm_(rows, operands.weight.slice(1, state), /*beta=*/0);
  }
  if (grads.weight.numel() == 0) return;
  Tensor previous_hs = operands.h.unsqueeze(0);
  if (input.size(0) > 1) previous_hs = at::cat({previous_hs, hs.slice(0, 0, -1)});
  grads.weight.addmm_(rows.t(), at::cat({previous_hs, input}, 2).flatten(0, 1), /*beta=*/0);
}

}  // namespace jitney::recurrent
