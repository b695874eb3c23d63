// A CUDA kernel here is a struct whose operator() does the work of one element or, if the struct
// has a type Shared, of one thread block of kThreads threads. The host can call operator() too, so
// the tests check all of a kernel's arithmetic and indexing without a GPU.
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

// Launches `count` elements or thread blocks on a stream of the current device. Returns null, or
// CUDA's error message if the launch failed. The .cu files instantiate it for each kernel.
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

// One phase of a thread block's work: each thread runs body(its index), followed by a barrier.
template <int Threads, class Body>
JITNEY_HOST_DEVICE void for_each_thread(const Body& body) {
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
JITNEY_HOST_DEVICE constexpr T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class To, class From>
JITNEY_HOST_DEVICE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace jitney::cuda
