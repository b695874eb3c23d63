// A CUDA kernel here is a struct whose operator() does the work of one element or, if it has a type
// Shared, of one block of kThreads threads. The host can call that too, so the tests check all of
// its arithmetic and indexing without a GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "ops/kernels/isa/sizes.h"

#ifdef __CUDACC__
#define JITNEY_HOST_DEVICE __host__ __device__
#else
#define JITNEY_HOST_DEVICE
#endif

#ifdef __CUDA_ARCH__
#define JITNEY_GPU_UNROLL(times) _Pragma(JITNEY_TEXT(unroll times))
#define JITNEY_TEXT(words) #words
#else
#define JITNEY_GPU_UNROLL(times)
#endif

namespace jitney::cuda {

template <class Work>
concept BlockWork = requires { typename Work::Shared; };

// Queues the elements or blocks below `count`, on a stream of the current device. Gives the reason
// if the launch failed, and otherwise null. The .cu files define it for each kind of work.
template <class Work>
const char* launch(const Work& work, int64_t count, void* stream);

template <class Work>
void run_on_host(const Work& work, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (BlockWork<Work>) {
      typename Work::Shared shared;
      work(i, shared);
    } else {
      work(i);
    }
  }
}

// One phase of a block's work: every thread runs body(its number), and then waits for the others.
template <int Threads, class Body>
JITNEY_HOST_DEVICE void each_thread(const Body& body) {
#ifdef __CUDA_ARCH__
  body(static_cast<int>(threadIdx.x));
  __syncthreads();
#else
  for (int thread = 0; thread < Threads; ++thread) body(thread);
#endif
}

template <class T>
JITNEY_HOST_DEVICE void add_atomically(T* to, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(to, value);
#else
  *to += value;
#endif
}

template <class T>
JITNEY_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class To, class From>
JITNEY_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace jitney::cuda
