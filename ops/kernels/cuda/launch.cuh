#pragma once

#include <cuda_runtime.h>

#include "ops/kernels/cuda/element.h"

namespace jitney::cuda {

constexpr int kThreadsPerBlock = 256;
constexpr int64_t kMaxBlocks = int64_t{1} << 30;

template <class Work>
__global__ void __launch_bounds__(kThreadsPerBlock)
    elementwise_kernel(const Work work, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * kThreadsPerBlock;
  for (int64_t i = int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; i < count; i += step) {
    work(i);
  }
}

template <class Work>
__global__ void __launch_bounds__(Work::kThreads) block_kernel(const Work work, int64_t first) {
  __shared__ typename Work::Shared shared;
  work(first + blockIdx.x, shared);
}

template <class Work>
const char* launch(const Work& work, int64_t count, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  const auto grid = [](int64_t blocks) {
    return static_cast<unsigned>(min_of(blocks, kMaxBlocks));
  };
  if constexpr (BlockWork<Work>) {
    for (int64_t first = 0; first < count; first += kMaxBlocks) {
      block_kernel<<<grid(count - first), Work::kThreads, 0, queue>>>(work, first);
    }
  } else {
    elementwise_kernel<<<grid(ceil_div(count, kThreadsPerBlock)), kThreadsPerBlock, 0, queue>>>(
        work, count);
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace jitney::cuda
