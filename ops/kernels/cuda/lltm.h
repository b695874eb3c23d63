// The LLTM's CUDA kernels. Arrays are contiguous, with the shapes given in recurrent/lltm.h. An
// element of work is one hidden unit of one sample.
#pragma once

#include "ops/kernels/cuda/element.h"

namespace jitney::cuda {

template <class T>
struct LltmGates {
  int64_t state;
  const T* z;  // [samples, 3, state]
  T* c;        // Updated.
  T* h;
  T* saved;  // Optional.

  JITNEY_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t sample = index / state;
    const T* unit_z = z + 2 * sample * state + index;
    apply(sample, index - sample * state, c[index], unit_z[0], unit_z[state], unit_z[2 * state]);
  }

  // `row` is step * batch + sample. Updates `cell`, and returns the new h.
  JITNEY_HOST_DEVICE T apply(int64_t row, int64_t unit, T& cell, T i, T o, T g) const {
    const T input = 1 / (1 + std::exp(-i));
    const T output = 1 / (1 + std::exp(-o));
    const T candidate = g > 0 ? g : std::expm1(g);
    const T tanh_c = std::tanh(cell += candidate * input);
    if (saved != nullptr) {
      T* unit_saved = saved + 4 * row * state + unit;
      unit_saved[0] = input;
      unit_saved[state] = output;
      unit_saved[2 * state] = candidate;
      unit_saved[3 * state] = tanh_c;
    }
    return h[row * state + unit] = tanh_c * output;
  }
};

template <class T>
struct LltmGateGradients {
  int64_t state;
  const T* saved;
  const T* grad_hs;  // Optional.
  T* grad_h;
  T* grad_c;  // Updated.
  T* grad_z;

  JITNEY_HOST_DEVICE void operator()(int64_t index) const {
    apply(index / state, index % state, grad_h[index], grad_c[index]);
  }

  JITNEY_HOST_DEVICE void apply(int64_t row, int64_t unit, T grad_next_h, T& grad_cell) const {
    const T* unit_saved = saved + 4 * row * state + unit;
    const T input = unit_saved[0];
    const T output = unit_saved[state];
    const T candidate = unit_saved[2 * state];
    const T tanh_c = unit_saved[3 * state];
    const T grad_total_h = grad_next_h + (grad_hs == nullptr ? 0 : grad_hs[row * state + unit]);
    const T total = grad_cell += grad_total_h * output * (1 - tanh_c * tanh_c);
    T* unit_grad_z = grad_z + 3 * row * state + unit;
    unit_grad_z[0] = total * candidate * input * (1 - input);
    unit_grad_z[state] = grad_total_h * tanh_c * output * (1 - output);
    unit_grad_z[2 * state] = total * input * (candidate > 0 ? 1 : candidate + 1);
  }
};

// One whole step, including the matrix products. A thread block computes one hidden unit for
// kSamples samples.
template <class T>
struct LltmCell {
  static constexpr int kSamples = 4;
  static constexpr int kThreadsPerSample = 32;
  static constexpr int kThreads = kSamples * kThreadsPerSample;
  struct Shared {
    T partial_sums[3][kThreads];
  };

  LltmGates<T> gates;  // Its z is unused.
  int64_t batch, features;
  const T *input, *weight, *bias, *h;

  [[nodiscard]] int64_t blocks() const { return gates.state * ceil_div(batch, kSamples); }

  JITNEY_HOST_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t state = gates.state;
    const int64_t unit = block % state;
    const int64_t first = block / state * kSamples;
    for_each_thread<kThreads>([&](int thread) {
      const int64_t sample = min_of(first + thread / kThreadsPerSample, batch - 1);
      T sums[3] = {};
      const auto add = [&](const T* values, int64_t count, const T* row) {
        JITNEY_GPU_UNROLL(4)
        for (int64_t k = thread % kThreadsPerSample; k < count; k += kThreadsPerSample) {
          for (int g = 0; g < 3; ++g)
            sums[g] += values[k] * row[g * state * (state + features) + k];
        }
      };
      add(h + sample * state, state, weight + unit * (state + features));
      add(input + sample * features, features, weight + unit * (state + features) + state);
      for (int g = 0; g < 3; ++g) shared.partial_sums[g][thread] = sums[g];
    });
    for_each_thread<kThreads>([&](int thread) {
      const int64_t sample = first + thread / kThreadsPerSample;
      if (thread % kThreadsPerSample != 0 || sample >= batch) return;
      T z[3];
      for (int g = 0; g < 3; ++g) {
        z[g] = bias[g * state + unit];
        for (int i = 0; i < kThreadsPerSample; ++i) z[g] += shared.partial_sums[g][thread + i];
      }
      gates.apply(sample, unit, gates.c[sample * state + unit], z[0], z[1], z[2]);
    });
  }
};

// Samples are independent, so one thread block can run all the steps of a sample in a single
// launch. That is faster only while the recurrent weights stay in cache.
template <class T>
struct LltmSteps {
  static constexpr int kThreads = 1024;
  static constexpr int kMaxState = 256;
  struct Shared {
    T vector[3 * kMaxState], cell[kMaxState], partial_sums[kThreads];
  };

  // shared.vector times a matrix. Several threads share each column's sum.
  struct Product {
    const T* matrix;
    int64_t stride;
    int rows, columns;

    JITNEY_HOST_DEVICE void compute(Shared& shared) const {
      const int slices = kThreads / columns;
      for_each_thread<kThreads>([&](int thread) {
        if (thread >= slices * columns) return;
        const T* column = matrix + thread % columns;
        T sum = 0;
        JITNEY_GPU_UNROLL(16)
        for (int k = thread / columns; k < rows; k += slices) {
          sum += shared.vector[k] * column[k * stride];
        }
        shared.partial_sums[thread] = sum;
      });
    }

    [[nodiscard]] JITNEY_HOST_DEVICE T result(const Shared& shared, int column) const {
      T sum = 0;
      for (int first = 0; first + columns <= kThreads; first += columns) {
        sum += shared.partial_sums[first + column];
      }
      return sum;
    }
  };

  int64_t steps, batch;
  Product product;
};

template <class T>
struct LltmForwardSteps : LltmSteps<T> {
  using LltmSteps<T>::kThreads;
  LltmGates<T> gates;  // z holds the input's contribution to each step.
  const T* h;

  JITNEY_HOST_DEVICE void operator()(int64_t sample, typename LltmSteps<T>::Shared& shared) const {
    const auto state = static_cast<int>(gates.state);
    for_each_thread<kThreads>([&](int unit) {
      if (unit >= state) return;
      shared.vector[unit] = h[sample * state + unit];
      shared.cell[unit] = gates.c[sample * state + unit];
    });
    for (int64_t t = 0; t < this->steps; ++t) {
      this->product.compute(shared);
      for_each_thread<kThreads>([&](int unit) {
        if (unit >= state) return;
        const int64_t row = t * this->batch + sample;
        const auto z = [&](int column) {
          return gates.z[3 * row * state + column] + this->product.result(shared, column);
        };
        shared.vector[unit] = gates.apply(row, unit, shared.cell[unit], z(unit), z(state + unit),
                                          z(2 * state + unit));
        if (t == this->steps - 1) gates.c[sample * state + unit] = shared.cell[unit];
      });
    }
  }
};

template <class T>
struct LltmBackwardSteps : LltmSteps<T> {
  using LltmSteps<T>::kThreads;
  LltmGateGradients<T> gates;  // Its grad_h is updated too.

  JITNEY_HOST_DEVICE void operator()(int64_t sample, typename LltmSteps<T>::Shared& shared) const {
    const auto state = static_cast<int>(gates.state);
    for (int64_t t = this->steps - 1; t >= 0; --t) {
      for_each_thread<kThreads>([&](int unit) {
        if (unit >= state) return;
        const int64_t row = t * this->batch + sample;
        const bool last = t == this->steps - 1;
        if (last) shared.cell[unit] = gates.grad_c[sample * state + unit];
        gates.apply(row, unit,
                    last ? gates.grad_h[sample * state + unit] : this->product.result(shared, unit),
                    shared.cell[unit]);
        for (int k = unit; k < 3 * state; k += state) {
          shared.vector[k] = gates.grad_z[3 * row * state + k];
        }
      });
      this->product.compute(shared);
    }
    for_each_thread<kThreads>([&](int unit) {
      if (unit >= state) return;
      gates.grad_h[sample * state + unit] = this->product.result(shared, unit);
      gates.grad_c[sample * state + unit] = shared.cell[unit];
    });
  }
};

}  // namespace jitney::cuda
