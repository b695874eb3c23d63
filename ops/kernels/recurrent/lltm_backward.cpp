// The LLTM's backward pass. Only the state's gradient must be propagated step by step. That loop
// stores the gradient of every pre-activation z, and the gradients of the input and the weight are
// then two large matrix products.
#include "ops/kernels/gemm/matmul.h"
#include "ops/kernels/recurrent/lltm.h"

namespace jitney::JITNEY_ISA {
namespace {

template <class T>
class LltmBackward {
  using V = Vec<T>;
  static constexpr int64_t kWidth = kPanelWidth<T>;

 public:
  LltmBackward(const recurrent::Problem<T>& problem, const recurrent::BackwardArrays<T>& arrays)
      : p_(problem),
        arrays_(arrays),
        rows_(problem.steps * problem.batch),
        gates_(3 * problem.state),
        k_size_(problem.state + problem.features),
        // An odd number of cache lines avoids cache set conflicts when the weight's gradient reads
        // down the columns.
        z_stride_((ceil_div(gates_, kPerCacheLine) | 1) * kPerCacheLine),
        grad_z_(rows_ * z_stride_) {}

  void run(const cpu::Executor& executor) const {
    backward_through_time(executor);
    sum_bias_gradient();
    if (arrays_.grad_input != nullptr) {
      multiply<T>({rows_, p_.features, gates_, grad_z_.data(), z_stride_, 1, p_.weight + p_.state,
                   k_size_, arrays_.grad_input},
                  executor);
    }
    if (arrays_.grad_weight != nullptr) {
      const Buffer<T> x(rows_ * k_size_);
      concatenate_states_and_inputs(x.data());
      multiply<T>({gates_, k_size_, rows_, grad_z_.data(), 1, z_stride_, x.data(), k_size_,
                   arrays_.grad_weight},
                  executor);
    }
  }

 private:
  static constexpr int64_t kPerCacheLine = 64 / sizeof(T);

  void backward_through_time(const cpu::Executor& executor) const {
    const int64_t count = ceil_div(p_.state, kWidth);
    const Buffer<T> panels(count * gates_ * kWidth);
    for (int64_t i = 0; i < count; ++i) {
      pack_panel(p_.weight + i * kWidth, k_size_, gates_, p_.state - i * kWidth,
                 panels.data() + i * gates_ * kWidth);
    }
    const auto run_samples = [&](int64_t begin, int64_t end) {
      for (int64_t t = p_.steps - 1; t >= 0; --t) {
        for (int64_t sample = begin; sample < end; ++sample) backward_through_gates(t, sample);
        for (int64_t j = 0; j < count; ++j) {
          // Starts with the panel that is still cached.
          const int64_t i = t % 2 == 0 ? j : count - 1 - j;
          multiply_panel<T>({grad_z_.data() + (t * p_.batch + begin) * z_stride_, z_stride_, 1,
                             panels.data() + i * gates_ * kWidth, gates_, nullptr, 0,
                             arrays_.grad_h + begin * p_.state + i * kWidth, p_.state,
                             min(kWidth, p_.state - i * kWidth)},
                            end - begin);
        }
      }
    };
    executor.for_ranges(p_.batch, rows_ * gates_ * p_.state >= kernels::kMinParallelWork,
                        run_samples);
  }

  void backward_through_gates(int64_t t, int64_t sample) const {
    const int64_t state = p_.state;
    const int64_t row = t * p_.batch + sample;
    const T* saved = arrays_.saved + row * recurrent::kSavedParts * state;
    T* grad_z = grad_z_.data() + row * z_stride_;
    T* grad_c = arrays_.grad_c + sample * state;
    for (int64_t unit = 0; unit < state; unit += kSize<V>) {
      const int64_t count = state - unit;
      const V input_gate = load<V>(saved + unit, count);
      const V output_gate = load<V>(saved + state + unit, count);
      const V candidate = load<V>(saved + 2 * state + unit, count);
      const V tanh_c = load<V>(saved + 3 * state + unit, count);
      V dh = load<V>(arrays_.grad_h + sample * state + unit, count);
      if (arrays_.grad_hs != nullptr) dh += load<V>(arrays_.grad_hs + row * state + unit, count);
      const V grad_tanh_c = dh * output_gate;
      const V dc = fma(grad_tanh_c, 1 - tanh_c * tanh_c, load<V>(grad_c + unit, count));
      const V grad_candidate = dc * input_gate;
      store(grad_c + unit, dc, count);
      store(grad_z + unit, grad_candidate * candidate * (1 - input_gate), count);
      store(grad_z + state + unit, grad_tanh_c * tanh_c * (1 - output_gate), count);
      store(grad_z + 2 * state + unit, grad_candidate * (min(candidate, V{}) + 1), count);
    }
  }

  void sum_bias_gradient() const {
    std::memset(arrays_.grad_bias, 0, gates_ * sizeof(T));
    constexpr int64_t kRowsPerSum =
        32;  // Summing in blocks has less rounding error than one long sum.
    for (int64_t first = 0; first < rows_; first += kRowsPerSum) {
      for (int64_t j = 0; j < gates_; j += kSize<V>) {
        V sum{};
        for (int64_t row = first; row < min(first + kRowsPerSum, rows_); ++row) {
          sum += load<V>(grad_z_.data() + row * z_stride_ + j, gates_ - j);
        }
        store(arrays_.grad_bias + j, load<V>(arrays_.grad_bias + j, gates_ - j) + sum, gates_ - j);
      }
    }
  }

  void concatenate_states_and_inputs(T* x) const {
    for (int64_t t = 0; t < p_.steps; ++t) {
      const T* h = t == 0 ? p_.h : arrays_.hs + (t - 1) * p_.batch * p_.state;
      for (int64_t sample = 0; sample < p_.batch; ++sample, x += k_size_) {
        std::memcpy(x, h + sample * p_.state, p_.state * sizeof(T));
        if (p_.features == 0) continue;
        std::memcpy(x + p_.state, p_.input + t * p_.input_stride_t + sample * p_.input_stride_b,
                    p_.features * sizeof(T));
      }
    }
  }

  const recurrent::Problem<T>& p_;
  const recurrent::BackwardArrays<T>& arrays_;
  int64_t rows_, gates_, k_size_, z_stride_;
  Buffer<T> grad_z_;
};

}  // namespace
}  // namespace jitney::JITNEY_ISA

namespace jitney::recurrent {

template <>
void Backward::run<JITNEY_ISA::kIsa>(const Problem<float>& problem,
                                     const BackwardArrays<float>& arrays,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::LltmBackward(problem, arrays).run(executor);
}

template <>
void Backward::run<JITNEY_ISA::kIsa>(const Problem<double>& problem,
                                     const BackwardArrays<double>& arrays,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::LltmBackward(problem, arrays).run(executor);
}

}  // namespace jitney::recurrent
