// The LLTM's forward pass. A block is one vector of hidden units. Each block has one panel of the
// weights, which holds its three gates side by side. The pre-activations z have the same layout.
#include "ops/kernels/elementwise/activations.h"
#include "ops/kernels/gemm/matmul.h"
#include "ops/kernels/isa/gather.h"
#include "ops/kernels/recurrent/lltm.h"

namespace jitney::JITNEY_ISA {
namespace {

static_assert(kPanelVectors == 3, "a panel holds the three gates");

// Packing the weights pays off beyond this many rows, counted over all steps.
constexpr int64_t kMaxUnpackedRows = 32;

struct Range {
  int64_t begin, end;
  [[nodiscard]] int64_t size() const { return end - begin; }
};

template <class T>
class LltmForward {
  using V = Vec<T>;
  static constexpr int64_t kVectorSize = kSize<V>;
  static constexpr int64_t kWidth = kPanelWidth<T>;

 public:
  LltmForward(const recurrent::Problem<T>& problem, const recurrent::ForwardArrays<T>& arrays)
      : p_(problem),
        arrays_(arrays),
        k_size_(problem.state + problem.features),
        blocks_(ceil_div(problem.state, kVectorSize)),
        z_stride_(blocks_ * kWidth),
        work_per_row_(3 * problem.state * k_size_) {}

  void run(const cpu::Executor& executor) const {
    if (p_.steps * p_.batch <= kMaxUnpackedRows) return run_unpacked(executor);

    const Buffer<T> panels(blocks_ * (k_size_ + 1) * kWidth);
    executor.for_ranges(blocks_, 4 * work_per_row_ >= kernels::kMinParallelWork,
                        [&](int64_t begin, int64_t end) { pack({begin, end}, panels.data()); });
    // Samples are independent, so threads that split the batch need not synchronise. But each
    // thread then reads all the weights, which is slower unless the weights are small or the thread
    // has many rows.
    const bool weights_are_small = work_per_row_ * static_cast<int64_t>(sizeof(T)) <= 384 * 1024;
    if (p_.batch >= executor.threads * (weights_are_small ? 1 : 4 * kTileRows)) {
      executor.for_ranges(p_.batch,
                          p_.steps * p_.batch * work_per_row_ >= kernels::kMinParallelWork,
                          [&](int64_t begin, int64_t end) {
                            run_packed({begin, end}, panels.data(), cpu::Executor{});
                          });
    } else {
      run_packed({0, p_.batch}, panels.data(), executor);
    }
  }

 private:
  [[nodiscard]] const T* previous_h(int64_t t, int64_t sample) const {
    return (t == 0 ? p_.h : arrays_.hs + (t - 1) * p_.batch * p_.state) + sample * p_.state;
  }
  void copy_input(int64_t t, int64_t sample, T* to) const {
    if (p_.features == 0) return;
    std::memcpy(to, p_.input + t * p_.input_stride_t + sample * p_.input_stride_b,
                p_.features * sizeof(T));
  }

  void run_unpacked(const cpu::Executor& executor) const {
    const int64_t x_stride = round_up(k_size_, kVectorSize);
    const Buffer<T> scratch(p_.batch * (x_stride + z_stride_));
    T* x = scratch.data();
    T* z = x + p_.batch * x_stride;
    for (int64_t t = 0; t < p_.steps; ++t) {
      for (int64_t sample = 0; sample < p_.batch; ++sample) {
        T* row = x + sample * x_stride;
        store(row + x_stride - kVectorSize, V{});
        std::memcpy(row, previous_h(t, sample), p_.state * sizeof(T));
        copy_input(t, sample, row + p_.state);
      }
      executor.for_ranges(blocks_, (p_.batch + 1) * work_per_row_ >= kernels::kMinParallelWork,
                          [&](int64_t begin, int64_t end) {
                            for (int64_t b = begin; b < end; ++b) dot_block(b, x, x_stride, z);
                            apply_gates(t, {0, p_.batch}, {begin, end}, z);
                          });
    }
  }

  void dot_block(int64_t block, const T* x, int64_t x_stride, T* z) const {
    T* out = z + block * kWidth;
    // Columns past the last unit repeat it, and are dropped later.
    const auto row_of = [&](int64_t column) JITNEY_LAMBDA {
      return column / kVectorSize * p_.state +
             min(block * kVectorSize + column % kVectorSize, p_.state - 1);
    };
    for (int64_t column = 0; column < kWidth; column += 4) {
      const T* weights[4];
      JITNEY_UNROLL
      for (int j = 0; j < 4; ++j) {
        weights[j] = p_.weight + row_of(min(column + j, kWidth - 1)) * k_size_;
      }
      for (int64_t row = 0; row < p_.batch; row += kDotRows) {
        with_constant<1, kDotRows>(min<int64_t>(kDotRows, p_.batch - row), [&](auto rows) {
          dot_tile<T, rows()>(x + row * x_stride, x_stride, weights, k_size_,
                              out + row * z_stride_ + column, z_stride_,
                              min<int64_t>(4, kWidth - column));
        });
      }
    }
    for (int gate = 0; gate < 3; ++gate) {
      const V bias = load<V>(arrays_.bias + gate * p_.state + block * kVectorSize,
                             p_.state - block * kVectorSize);
      for (int64_t row = 0; row < p_.batch; ++row) {
        T* at = out + row * z_stride_ + gate * kVectorSize;
        store(at, load<V>(at) + bias);
      }
    }
  }

  // The recurrent panels come first, all together, since every step streams through them.
  // Each input panel is followed by its bias.
  [[nodiscard]] int64_t recurrent_panel(int64_t block) const { return block * p_.state * kWidth; }
  [[nodiscard]] int64_t input_panel(int64_t block) const {
    return recurrent_panel(blocks_) + block * (p_.features + 1) * kWidth;
  }

  void pack(Range blocks, T* panels) const {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const int64_t units = min(kVectorSize, p_.state - block * kVectorSize);
      T* recurrent = panels + recurrent_panel(block);
      T* input = panels + input_panel(block);
      if (units < kVectorSize) {
        std::memset(recurrent, 0, p_.state * kWidth * sizeof(T));
        std::memset(input, 0, p_.features * kWidth * sizeof(T));
      }
      for (int gate = 0; gate < 3; ++gate) {
        const int64_t first = gate * p_.state + block * kVectorSize;
        const T* rows = p_.weight + first * k_size_;
        transpose(rows, k_size_, units, p_.state, recurrent + gate * kVectorSize, kWidth);
        transpose(rows + p_.state, k_size_, units, p_.features, input + gate * kVectorSize, kWidth);
        store(input + p_.features * kWidth + gate * kVectorSize,
              load<V>(arrays_.bias + first, units));
      }
    }
  }

  void run_packed(Range samples, const T* panels, const cpu::Executor& executor) const {
    // The input's contribution to z does not depend on the state. With few samples, it is computed
    // for several steps at once, to fill the microkernel's rows.
    const int64_t rows = samples.size();
    const int64_t steps_at_once = min(max<int64_t>(1, 16 / rows), p_.steps);
    const Buffer<T> x(steps_at_once * rows * p_.features);
    const Buffer<T> z(steps_at_once * rows * z_stride_);
    for (int64_t t = 0; t < p_.steps; ++t) {
      const int64_t input_rows =
          t % steps_at_once == 0 ? min(steps_at_once, p_.steps - t) * rows : 0;
      for (int64_t row = 0; row < input_rows; ++row) {
        copy_input(t + row / rows, samples.begin + row % rows, x.data() + row * p_.features);
      }
      T* z_now = z.data() + t % steps_at_once * rows * z_stride_;
      const auto step = [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          // Alternating the direction starts each step on the panels that are still cached.
          const int64_t block = t % 2 == 0 ? i : begin + end - 1 - i;
          const T* input = panels + input_panel(block);
          multiply_panel<T>({x.data(), p_.features, 1, input, p_.features,
                             input + p_.features * kWidth, 0, z.data() + block * kWidth, z_stride_},
                            input_rows);
          T* out = z_now + block * kWidth;
          multiply_panel<T>(
              {previous_h(t, samples.begin), p_.state, 1, panels + recurrent_panel(block), p_.state,
               out, z_stride_, out, z_stride_},
              rows);
        }
        apply_gates(t, samples, {begin, end}, z_now);
      };
      executor.for_ranges(blocks_, (rows + 1) * work_per_row_ >= kernels::kMinParallelWork, step);
    }
  }

  // Uses several passes with short dependency chains, so that the CPU overlaps more iterations.
  __attribute__((noinline)) void apply_gates(int64_t t, Range samples, Range blocks, T* z) const {
    const int64_t state = p_.state;
    for (int64_t sample = samples.begin; sample < samples.end; ++sample, z += z_stride_) {
      const auto for_each_block = [&](const auto& body) JITNEY_LAMBDA {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          body(z + block * kWidth, block * kVectorSize, state - block * kVectorSize);
        }
      };
      const int64_t row = t * p_.batch + sample;
      T* c = arrays_.c + sample * state;
      T* h = arrays_.hs + row * state;
      T* saved =
          arrays_.saved == nullptr ? nullptr : arrays_.saved + row * recurrent::kSavedParts * state;
      for_each_block([](T* gates, int64_t, int64_t) JITNEY_LAMBDA {
        store(gates, sigmoid_denominator(load<V>(gates)));
        store(gates + kVectorSize, sigmoid_denominator(load<V>(gates + kVectorSize)));
        store(gates + 2 * kVectorSize, elu(load<V>(gates + 2 * kVectorSize)));
      });
      for_each_block([&](T* gates, int64_t unit, int64_t count) JITNEY_LAMBDA {
        const V input_gate = 1 / load<V>(gates);
        const V candidate = load<V>(gates + 2 * kVectorSize);
        const V cell = fma(candidate, input_gate, load<V>(c + unit, count));
        store(c + unit, cell, count);
        store(gates, cell + cell);
        if (saved == nullptr) return;
        store(saved + unit, input_gate, count);
        store(saved + 2 * state + unit, candidate, count);
      });
      for_each_block([](T* gates, int64_t, int64_t)
                         JITNEY_LAMBDA { store(gates, expm1(load<V>(gates))); });
      for_each_block([&](T* gates, int64_t unit, int64_t count) JITNEY_LAMBDA {
        const V output_gate = 1 / load<V>(gates + kVectorSize);
        const V tanh_c = load<V>(gates) / (load<V>(gates) + 2);  // tanh(c)
        store(h + unit, tanh_c * output_gate, count);
        if (saved == nullptr) return;
        store(saved + state + unit, output_gate, count);
        store(saved + 3 * state + unit, tanh_c, count);
      });
    }
  }

  const recurrent::Problem<T>& p_;
  const recurrent::ForwardArrays<T>& arrays_;
  int64_t k_size_, blocks_, z_stride_, work_per_row_;
};

}  // namespace
}  // namespace jitney::JITNEY_ISA

namespace jitney::recurrent {

template <>
void Forward::run<JITNEY_ISA::kIsa>(const Problem<float>& problem,
                                    const ForwardArrays<float>& arrays,
                                    const cpu::Executor& executor) {
  JITNEY_ISA::LltmForward(problem, arrays).run(executor);
}

template <>
void Forward::run<JITNEY_ISA::kIsa>(const Problem<double>& problem,
                                    const ForwardArrays<double>& arrays,
                                    const cpu::Executor& executor) {
  JITNEY_ISA::LltmForward(problem, arrays).run(executor);
}

}  // namespace jitney::recurrent
