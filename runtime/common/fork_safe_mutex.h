// A mutex that the child of a fork never inherits in the locked state.
#pragma once

#include <pthread.h>

#include <mutex>
#include <shared_mutex>

namespace jitney {

// fork() waits until no thread holds any of these. So the holder must not need the GIL, which the
// forking thread may have.
class ForkSafeMutex {
 public:
  void lock() {
    if (held_++ == 0) gate().lock_shared();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    if (--held_ == 0) gate().unlock_shared();
  }

 private:
  static std::shared_mutex& gate() {
    static std::shared_mutex gate;
    // The child's thread has a new id, so it cannot unlock what the parent's locked.
    [[maybe_unused]] static const int handlers = pthread_atfork(
        [] { gate.lock(); }, [] { gate.unlock(); }, [] { std::construct_at(&gate); });
    return gate;
  }

  static inline thread_local int held_ = 0;
  std::mutex mutex_;
};

}  // namespace jitney
