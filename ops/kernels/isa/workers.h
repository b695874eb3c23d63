// Divides a kernel's tasks among threads that each have scratch memory of their own.
#pragma once

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/sizes.h"

namespace jitney::kernels {

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kMinParallelWork = 200'000;
// The same for kernels that are bound by memory, in elements.
constexpr int64_t kMinParallelElements = 24'000;

constexpr int64_t kLineFloats = 16;

// The temporary memory that a kernel needs, in floats. The caller provides it.
struct ScratchSize {
  int64_t shared = 0;
  int64_t per_worker = 0;

  [[nodiscard, gnu::always_inline]] constexpr int64_t worker_offset(int64_t worker) const {
    return round_up(shared, kLineFloats) + worker * round_up(per_worker, kLineFloats);
  }
  [[nodiscard, gnu::always_inline]] constexpr int64_t total(int64_t threads) const {
    return worker_offset(threads);
  }
};

// Calls body(worker, begin, end) on even shares of [0, count). `worker` is below executor.threads,
// and no two concurrent calls have the same one.
template <class F>
void for_workers(const cpu::Executor& executor, int64_t count, bool worth_threads, const F& body) {
  const int64_t workers = !worth_threads ? 1 : count < executor.threads ? count : executor.threads;
  executor.for_ranges(workers, true, [&](int64_t first, int64_t last) {
    body(first, count * first / workers, count * last / workers);
  });
}

}  // namespace jitney::kernels
