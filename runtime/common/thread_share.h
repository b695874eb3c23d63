#pragma once

namespace jitney {

// While it lives, reserves the calling thread's share of the thread budget, and limits torch to
// that share.
class ThreadShare {
 public:
  explicit ThreadShare(int most);
  ThreadShare(const ThreadShare&) = delete;
  ThreadShare& operator=(const ThreadShare&) = delete;
  ~ThreadShare();

  // Caps every later share of the calling thread.
  static void cap_this_thread(int threads);

 private:
  int before_;
  int threads_ = 1;
  int mkl_before_ = 0;
};

}  // namespace jitney
