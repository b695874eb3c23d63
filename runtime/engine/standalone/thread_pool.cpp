#include "runtime/engine/standalone/thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>
#include <utility>
#include <vector>

namespace jitney::engine::standalone {

class ThreadPool::Workers {
 public:
  // The workers that the calling thread's kernels use. Null inside a job, whose own loops run
  // alone.
  static inline thread_local Workers* current = nullptr;

  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() {
    body_ = nullptr;
    jobs_.advance();
  }

  void start(int threads) {
    for (int index = 1; index < threads; ++index)
      threads_.emplace_back([this, index] { work(index); });
  }

  static void split(int64_t count, cpu::Executor::Body body, const void* context) {
    Workers* self = std::exchange(current, nullptr);
    if (self == nullptr) return body(context, 0, count);
    self->count_ = count;
    self->body_ = body;
    self->context_ = context;
    const uint32_t target = self->finished_.value + self->threads_.size();
    self->jobs_.advance();
    self->run_share(0);
    for (uint32_t seen = 0; (seen = self->finished_.value) != target;) self->finished_.wait(seen);
    current = self;
    if (self->has_failed_.exchange(false)) throw std::bad_alloc();
  }

 private:
  struct alignas(64) Counter {
    void advance() {
      ++value;
      if (sleepers > 0)
        syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
    }

    // Spins first, since the next step of a plan follows within microseconds.
    void wait(uint32_t seen) {
      const auto give_up = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
      while (value == seen) {
        if (std::chrono::steady_clock::now() < give_up) continue;
        ++sleepers;
        syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
        --sleepers;
      }
    }

    std::atomic<uint32_t> value = 0, sleepers = 0;
  };

  void run_share(int64_t index) {
    const int64_t shares = std::ssize(threads_) + 1;
    const int64_t begin = count_ * index / shares;
    const int64_t end = count_ * (index + 1) / shares;
    try {
      if (begin < end) body_(context_, begin, end);
    } catch (const std::bad_alloc&) {  // Kernels throw nothing else.
      has_failed_ = true;
    }
  }

  void work(int index) {
    for (uint32_t done = 0;; ++done) {
      jobs_.wait(done);
      if (body_ == nullptr) return;
      run_share(index);
      finished_.advance();
    }
  }

  Counter jobs_, finished_;
  int64_t count_ = 0;
  cpu::Executor::Body body_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> has_failed_ = false;
  std::vector<std::jthread> threads_;
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {}

ThreadPool::~ThreadPool() {
  if (process_ != getpid()) std::ignore = workers_.release();  // The threads are the parent's.
}

cpu::Executor ThreadPool::executor() {
  if (threads_ == 1) return {};
  if (process_ != getpid()) {
    std::ignore = workers_.release();
    auto started = std::make_unique<Workers>();
    started->start(threads_);
    workers_ = std::move(started);
    process_ = getpid();
  }
  Workers::current = workers_.get();
  return {threads_, Workers::split};
}

}  // namespace jitney::engine::standalone
