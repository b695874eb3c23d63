// The LLTM. Arrays are contiguous, and are as lltm/kernel.h describes. An element is one unit of
// one sample.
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
    const T* own = z + 2 * sample * state + index;
    apply(sample, index - sample * state, c[index], own[0], own[state], own[2 * state]);
  }

  // `row` counts the samples of every step.
  JITNEY_HOST_DEVICE T apply(int64_t row, int64_t unit, T& cell, T i, T o, T g) const {
    const T input = 1 / (1 + std::exp(-i));
    const T output = 1 / (1 + std::exp(-o));
    const T candidate = g > 0 ? g : std::expm1(g);
    const T squashed = std::tanh(cell += candidate * input);
    if (saved != nullptr) {
      T* kept = saved + 4 * row * state + unit;
      kept[0] = input;
      kept[state] = output;
      kept[2 * state] = candidate;
      kept[3 * state] = squashed;
    }
    return h[row * state + unit] = squashed * output;
  }
};

template <class T>
struct LltmGateGradients {
  int64_t state;
  const T* saved;
  const T* of_hs;  // Optional.
  T* of_h;
  T* of_c;  // Updated.
  T* of_z;

  JITNEY_HOST_DEVICE void operator()(int64_t index) const {
    apply(index / state, index % state, of_h[index], of_c[index]);
  }

  JITNEY_HOST_DEVICE void apply(int64_t row, int64_t unit, T from_later, T& of_cell) const {
    const T* kept = saved + 4 * row * state + unit;
    const T input = kept[0];
    const T output = kept[state];
    const T candidate = kept[2 * state];
    const T squashed = kept[3 * state];
    const T incoming = from_later + (of_hs == nullptr ? 0 : of_hs[row * state + unit]);
    const T total = of_cell += incoming * output * (1 - squashed * squashed);
    T* own = of_z + 3 * row * state + unit;
    own[0] = total * candidate * input * (1 - input);
    own[state] = incoming * squashed * output * (1 - output);
    own[2 * state] = total * input * (candidate > 0 ? 1 : candidate + 1);
  }
};

// A whole step, products included. A block takes one unit of a few samples.
template <class T>
struct LltmCell {
  static constexpr int kSamples = 4;
  static constexpr int kLanes = 32;
  static constexpr int kThreads = kSamples * kLanes;
  struct Shared {
    T parts[3][kThreads];
  };

  LltmGates<T> gates;  // Without z.
  int64_t batch, features;
  const T *input, *weight, *bias, *h;

  [[nodiscard]] int64_t blocks() const { return gates.state * ceil_div(batch, kSamples); }

  JITNEY_HOST_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t state = gates.state;
    const int64_t unit = block % state;
    const int64_t first = block / state * kSamples;
    each_thread<kThreads>([&](int thread) {
      const int64_t sample = smaller(first + thread / kLanes, batch - 1);
      T sums[3] = {};
      const auto add = [&](const T* values, int64_t count, const T* row) {
        JITNEY_GPU_UNROLL(4)
        for (int64_t k = thread % kLanes; k < count; k += kLanes) {
          for (int g = 0; g < 3; ++g)
            sums[g] += values[k] * row[g * state * (state + features) + k];
        }
      };
      add(h + sample * state, state, weight + unit * (state + features));
      add(input + sample * features, features, weight + unit * (state + features) + state);
      for (int g = 0; g < 3; ++g) shared.parts[g][thread] = sums[g];
    });
    each_thread<kThreads>([&](int thread) {
      const int64_t sample = first + thread / kLanes;
      if (thread % kLanes != 0 || sample >= batch) return;
      T z[3];
      for (int g = 0; g < 3; ++g) {
        z[g] = bias[g * state + unit];
        for (int i = 0; i < kLanes; ++i) z[g] += shared.parts[g][thread + i];
      }
      gates.apply(sample, unit, gates.c[sample * state + unit], z[0], z[1], z[2]);
    });
  }
};

// Samples never meet, so one block can take a sample through every step, in a single launch. Its
// share of the weights has to stay in a cache for that to pay.
template <class T>
struct LltmSteps {
  static constexpr int kThreads = 1024;
  static constexpr int kMaxState = 256;
  struct Shared {
    T vector[3 * kMaxState], cell[kMaxState], parts[kThreads];
  };

  // A vector times a matrix, with each column's sum spread over several threads.
  struct Product {
    const T* matrix;
    int64_t stride;
    int rows, columns;

    JITNEY_HOST_DEVICE void compute(Shared& shared) const {
      const int slices = kThreads / columns;
      each_thread<kThreads>([&](int thread) {
        if (thread >= slices * columns) return;
        const T* column = matrix + thread % columns;
        T sum = 0;
        JITNEY_GPU_UNROLL(16)
        for (int k = thread / columns; k < rows; k += slices) {
          sum += shared.vector[k] * column[k * stride];
        }
        shared.parts[thread] = sum;
      });
    }

    [[nodiscard]] JITNEY_HOST_DEVICE T result(const Shared& shared, int column) const {
      T sum = 0;
      for (int first = 0; first + columns <= kThreads; first += columns) {
        sum += shared.parts[first + column];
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
  LltmGates<T> gates;  // z holds the inputs' part of each step.
  const T* h;

  JITNEY_HOST_DEVICE void operator()(int64_t sample, typename LltmSteps<T>::Shared& shared) const {
    const auto state = static_cast<int>(gates.state);
    each_thread<kThreads>([&](int unit) {
      if (unit >= state) return;
      shared.vector[unit] = h[sample * state + unit];
      shared.cell[unit] = gates.c[sample * state + unit];
    });
    for (int64_t t = 0; t < this->steps; ++t) {
      this->product.compute(shared);
      each_thread<kThreads>([&](int unit) {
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
  LltmGateGradients<T> gates;  // of_h is updated too.

  JITNEY_HOST_DEVICE void operator()(int64_t sample, typename LltmSteps<T>::Shared& shared) const {
    const auto state = static_cast<int>(gates.state);
    for (int64_t t = this->steps - 1; t >= 0; --t) {
      each_thread<kThreads>([&](int unit) {
        if (unit >= state) return;
        const int64_t row = t * this->batch + sample;
        const bool last = t == this->steps - 1;
        if (last) shared.cell[unit] = gates.of_c[sample * state + unit];
        gates.apply(row, unit,
                    last ? gates.of_h[sample * state + unit] : this->product.result(shared, unit),
                    shared.cell[unit]);
        for (int k = unit; k < 3 * state; k += state) {
          shared.vector[k] = gates.of_z[3 * row * state + k];
        }
      });
      this->product.compute(shared);
    }
    each_thread<kThreads>([&](int unit) {
      if (unit >= state) return;
      gates.of_h[sample * state + unit] = this->product.result(shared, unit);
      gates.of_c[sample * state + unit] = shared.cell[unit];
    });
  }
};

}  // namespace jitney::cuda
