// Only the state's gradient has to walk back step by step. It leaves the gradient of every
// pre-activation z behind, and the others then come from two large products.
#include "ops/kernels/gemm/matmul.h"
#include "ops/kernels/recurrent/lltm.h"

namespace jitney::JITNEY_ISA {
namespace {

template <class T>
class SequenceGradient {
  using V = Vec<T>;
  static constexpr int64_t kWidth = kPanelWidth<T>;

 public:
  SequenceGradient(const recurrent::Problem<T>& problem, const recurrent::BackwardArrays<T>& arrays)
      : p_(problem),
        a_(arrays),
        rows_(problem.steps * problem.batch),
        gates_(3 * problem.state),
        depth_(problem.state + problem.features),
        // An odd number of cache lines, as the weight's gradient reads down the columns.
        z_stride_((ceil_div(gates_, kLine) | 1) * kLine),
        grad_z_(rows_ * z_stride_) {}

  void run(const cpu::Executor& executor) const {
    walk_back(executor);
    sum_bias_gradient();
    if (a_.grad_input != nullptr) {
      multiply<T>({rows_, p_.features, gates_, grad_z_.data(), z_stride_, 1, p_.weight + p_.state,
                   depth_, a_.grad_input},
                  executor);
    }
    if (a_.grad_weight != nullptr) {
      const Buffer<T> x(rows_ * depth_);
      join_states_and_inputs(x.data());
      multiply<T>(
          {gates_, depth_, rows_, grad_z_.data(), 1, z_stride_, x.data(), depth_, a_.grad_weight},
          executor);
    }
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);

  void walk_back(const cpu::Executor& executor) const {
    const int64_t count = ceil_div(p_.state, kWidth);
    const Buffer<T> panels(count * gates_ * kWidth);
    for (int64_t i = 0; i < count; ++i) {
      pack_panel(p_.weight + i * kWidth, depth_, gates_, p_.state - i * kWidth,
                 panels.data() + i * gates_ * kWidth);
    }
    const auto walk = [&](int64_t begin, int64_t end) {
      for (int64_t t = p_.steps - 1; t >= 0; --t) {
        for (int64_t sample = begin; sample < end; ++sample) back_through_gates(t, sample);
        for (int64_t j = 0; j < count; ++j) {
          const int64_t i = t % 2 == 0 ? j : count - 1 - j;  // The last panel is still cached.
          multiply_panel<T>({grad_z_.data() + (t * p_.batch + begin) * z_stride_, z_stride_, 1,
                             panels.data() + i * gates_ * kWidth, gates_, nullptr, 0,
                             a_.grad_h + begin * p_.state + i * kWidth, p_.state,
                             min(kWidth, p_.state - i * kWidth)},
                            end - begin);
        }
      }
    };
    executor.for_ranges(p_.batch, rows_ * gates_ * p_.state >= kWorkForThreads, walk);
  }

  void back_through_gates(int64_t t, int64_t sample) const {
    const int64_t state = p_.state;
    const int64_t row = t * p_.batch + sample;
    const T* saved = a_.saved + row * recurrent::kSavedParts * state;
    T* grad_z = grad_z_.data() + row * z_stride_;
    T* grad_c = a_.grad_c + sample * state;
    for (int64_t unit = 0; unit < state; unit += kSize<V>) {
      const int64_t count = state - unit;
      const V input_gate = load<V>(saved + unit, count);
      const V output_gate = load<V>(saved + state + unit, count);
      const V candidate = load<V>(saved + 2 * state + unit, count);
      const V squashed = load<V>(saved + 3 * state + unit, count);
      V dh = load<V>(a_.grad_h + sample * state + unit, count);
      if (a_.grad_hs != nullptr) dh += load<V>(a_.grad_hs + row * state + unit, count);
      const V gated = dh * output_gate;
      const V dc = fma(gated, 1 - squashed * squashed, load<V>(grad_c + unit, count));
      const V admitted = dc * input_gate;
      store(grad_c + unit, dc, count);
      store(grad_z + unit, admitted * candidate * (1 - input_gate), count);
      store(grad_z + state + unit, gated * squashed * (1 - output_gate), count);
      store(grad_z + 2 * state + unit, admitted * (min(candidate, V{}) + 1), count);
    }
  }

  void sum_bias_gradient() const {
    std::memset(a_.grad_bias, 0, gates_ * sizeof(T));
    constexpr int64_t kRun = 32;  // Partial sums round less than one long one.
    for (int64_t first = 0; first < rows_; first += kRun) {
      for (int64_t j = 0; j < gates_; j += kSize<V>) {
        V sum{};
        for (int64_t row = first; row < min(first + kRun, rows_); ++row) {
          sum += load<V>(grad_z_.data() + row * z_stride_ + j, gates_ - j);
        }
        store(a_.grad_bias + j, load<V>(a_.grad_bias + j, gates_ - j) + sum, gates_ - j);
      }
    }
  }

  void join_states_and_inputs(T* x) const {
    for (int64_t t = 0; t < p_.steps; ++t) {
      const T* h = t == 0 ? p_.h : a_.hs + (t - 1) * p_.batch * p_.state;
      for (int64_t sample = 0; sample < p_.batch; ++sample, x += depth_) {
        std::memcpy(x, h + sample * p_.state, p_.state * sizeof(T));
        if (p_.features == 0) continue;
        std::memcpy(x + p_.state, p_.input + t * p_.input_stride_t + sample * p_.input_stride_b,
                    p_.features * sizeof(T));
      }
    }
  }

  const recurrent::Problem<T>& p_;
  const recurrent::BackwardArrays<T>& a_;
  int64_t rows_, gates_, depth_, z_stride_;
  Buffer<T> grad_z_;
};

}  // namespace
}  // namespace jitney::JITNEY_ISA

namespace jitney::recurrent {

template <>
void Backward::run<JITNEY_ISA::kIsa>(const Problem<float>& problem,
                                     const BackwardArrays<float>& arrays,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::SequenceGradient(problem, arrays).run(executor);
}

template <>
void Backward::run<JITNEY_ISA::kIsa>(const Problem<double>& problem,
                                     const BackwardArrays<double>& arrays,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::SequenceGradient(problem, arrays).run(executor);
}

}  // namespace jitney::recurrent
