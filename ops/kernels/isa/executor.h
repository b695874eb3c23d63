// A parallel-for interface, so that kernels do not depend on a particular thread pool.
#pragma once

#include <cstdint>

namespace jitney::cpu {

struct Executor {
  using Body = void (*)(const void* context, int64_t begin, int64_t end);

  int64_t threads = 1;
  // Calls `body` on disjoint ranges that cover [0, count), and returns when all are done.
  // The ranges may run one after another, so they must not wait for each other.
  void (*split)(int64_t count, Body body, const void* context) = nullptr;

  // Calls body(begin, end) on ranges that cover [0, count). If `worth_threads` is false, it makes
  // one call on the calling thread.
  template <class F>
  void for_ranges(int64_t count, bool worth_threads, const F& body) const {
    if (count <= 0) return;
    if (threads == 1 || count == 1 || !worth_threads) return body(int64_t{0}, count);
    split(
        count,
        [](const void* context, int64_t begin, int64_t end) {
          (*static_cast<const F*>(context))(begin, end);
        },
        &body);
  }
};

// Runs on torch's intra-op thread pool. Defined in ops/torch, since the kernels do not link torch.
[[gnu::visibility("default")]] Executor torch_executor();

}  // namespace jitney::cpu
