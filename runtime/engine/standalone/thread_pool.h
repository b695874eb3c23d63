// The threads of one stream, for a program that has no torch to lend them.
#pragma once

#include <sys/types.h>

#include <memory>

#include "ops/kernels/isa/executor.h"

namespace jitney::engine::standalone {

class ThreadPool {
 public:
  // `threads` counts the calling thread.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // For the calling thread, until it asks another pool. In the child of a fork, this starts the
  // threads again.
  cpu::Executor executor();

 private:
  class Workers;

  int threads_;
  pid_t process_ = 0;
  std::unique_ptr<Workers> workers_;
};

}  // namespace jitney::engine::standalone
