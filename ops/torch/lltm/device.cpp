#include "ops/torch/lltm/device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sum.h>

#include "ops/kernels/cuda/lltm.h"
#include "ops/torch/route.h"

namespace jitney::recurrent {
namespace {

using at::Tensor;

// Past this many multiply-adds in a step, cuBLAS's products are worth their own launches.
constexpr int64_t kSmallStep = int64_t{1} << 26;

Tensor by_step(const Tensor& tensor) { return tensor.dim() == 2 ? tensor.unsqueeze(0) : tensor; }

template <class F>
void with_type(const Tensor& tensor, const F& body) {
  tensor.scalar_type() == at::kDouble ? body(double{}) : body(float{});
}

template <class T>
T* data(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<T>() : nullptr;
}

template <class T>
const T* read(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

bool in_one_launch(const Tensor& h) {
  return route_for(h) == Route::cuda && h.size(1) <= cuda::LltmSteps<float>::kMaxState &&
         3 * h.numel() * h.size(1) <= kSmallStep;
}

template <class T>
cuda::LltmGates<T> gates_of(const Tensor& z, const Tensor& c, const Tensor& h,
                            const Tensor& saved) {
  return {c.size(1), read<T>(z), data<T>(c), data<T>(h), data<T>(saved)};
}

template <class T>
cuda::LltmSteps<T> steps_of(const Tensor& z, const Tensor& matrix) {
  return {z.size(0),
          z.size(1),
          {read<T>(matrix), matrix.stride(0), static_cast<int>(matrix.size(0)),
           static_cast<int>(matrix.size(1))}};
}

void gates(const Tensor& z, const Tensor& c, const Tensor& h, const Tensor& saved) {
  if (route_for(z) == Route::cuda) {
    return with_type(
        z, [&]<class T>(T) { run_cuda_kernel(z, c.numel(), gates_of<T>(z, c, h, saved)); });
  }
  const auto parts = z.chunk(3, 1);
  const Tensor input = parts[0].sigmoid();
  const Tensor output = parts[1].sigmoid();
  const Tensor candidate = at::elu(parts[2]);
  const Tensor squashed = c.addcmul_(candidate, input).tanh();
  h.copy_(squashed * output);
  if (saved.defined()) saved.copy_(at::cat({input, output, candidate, squashed}, 1));
}

template <class T>
cuda::LltmGateGradients<T> gradients_of(const Tensor& saved, const Tensor& of_hs,
                                        const Gradients& of, const Tensor& of_z) {
  return {of.c.size(1),  read<T>(saved), read<T>(of_hs),
          data<T>(of.h), data<T>(of.c),  data<T>(of_z)};
}

void back_through_gates(const Tensor& saved, const Tensor& of_hs, const Gradients& of,
                        const Tensor& of_z) {
  if (route_for(saved) == Route::cuda) {
    return with_type(saved, [&]<class T>(T) {
      run_cuda_kernel(saved, of.c.numel(), gradients_of<T>(saved, of_hs, of, of_z));
    });
  }
  if (of_hs.defined()) of.h.add_(of_hs);
  const auto kept = saved.chunk(4, 1);
  const auto& [input, output, candidate, squashed] = std::tie(kept[0], kept[1], kept[2], kept[3]);
  of.c.add_(of.h * output * (1 - squashed * squashed));
  of_z.copy_(
      at::cat({of.c * candidate * input * (1 - input), of.h * squashed * output * (1 - output),
               of.c * input * (candidate.clamp_max(0) + 1)},
              1));
}

Tensor step_of(const Tensor& optional, int64_t t) {
  return optional.defined() ? by_step(optional)[t] : optional;
}

}  // namespace

void forward_on_device(const Operands& given, const Tensor& bias, const Tensor& c, const Tensor& hs,
                       const Tensor& saved) {
  const int64_t batch = c.size(0);
  const int64_t state = c.size(1);
  if (route_for(c) == Route::cuda && hs.numel() == c.numel() &&
      batch * given.weight.numel() <= kSmallStep) {
    return with_type(c, [&]<class T>(T) {
      const cuda::LltmCell<T> cell{
          gates_of<T>({}, c, hs, saved), batch,         given.input.size(-1), read<T>(given.input),
          read<T>(given.weight),         read<T>(bias), read<T>(given.h)};
      run_cuda_kernel(c, cell.blocks(), cell);
    });
  }
  const Tensor from_state = given.weight.slice(1, 0, state).t();
  // The inputs' part of every step is one product.
  const Tensor z =
      at::linear(by_step(given.input), given.weight.slice(1, state), bias.flatten()).contiguous();
  if (in_one_launch(c)) {
    const Tensor matrix = from_state.contiguous();
    return with_type(c, [&]<class T>(T) {
      run_cuda_kernel(c, batch,
                      cuda::LltmForwardSteps<T>{steps_of<T>(z, matrix),
                                                gates_of<T>(z, c, hs, saved), read<T>(given.h)});
    });
  }
  Tensor h = given.h;
  for (int64_t t = 0; t < z.size(0); ++t) {
    const Tensor sums = z[t].addmm_(h, from_state);
    h = step_of(hs, t);
    gates(sums, c, h, step_of(saved, t));
  }
}

void backward_on_device(const Operands& given, const Tensor& hs, const Tensor& saved,
                        const Gradients& of) {
  const Tensor input = by_step(given.input);
  const int64_t state = given.h.size(1);
  const Tensor to_state = given.weight.slice(1, 0, state);
  const Tensor of_z = at::empty({input.size(0), input.size(1), 3 * state}, input.options());
  if (in_one_launch(of.h)) {
    with_type(of_z, [&]<class T>(T) {
      run_cuda_kernel(of_z, input.size(1),
                      cuda::LltmBackwardSteps<T>{steps_of<T>(of_z, to_state),
                                                 gradients_of<T>(saved, of.hs, of, of_z)});
    });
  } else {
    for (int64_t t = input.size(0) - 1; t >= 0; --t) {
      back_through_gates(step_of(saved, t), step_of(of.hs, t), of, of_z[t]);
      of.h.addmm_(of_z[t], to_state, /*beta=*/0);
    }
  }
  const Tensor rows = of_z.flatten(0, 1);
  Tensor of_bias = of.bias;
  at::sum_out(of_bias, rows, 0);
  if (of.input.numel() > 0) {
    of.input.flatten(0, -2).addmm_(rows, given.weight.slice(1, state), /*beta=*/0);
  }
  if (of.weight.numel() == 0) return;
  Tensor before = given.h.unsqueeze(0);
  if (input.size(0) > 1) before = at::cat({before, hs.slice(0, 0, -1)});
  of.weight.addmm_(rows.t(), at::cat({before, input}, 2).flatten(0, 1), /*beta=*/0);
}

}  // namespace jitney::recurrent
