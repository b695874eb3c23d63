// Makes it safe to call a model on inputs that nobody sent.
#pragma once

#include <cstdint>

namespace jitney::verify {

// While a Trial lives, TorchScript calls on this thread neither print nor save files, and a call
// whose loops turn too often fails: a `while` that ends on real data may never end on made-up data.
class Trial {
 public:
  Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  // Call this after a call on real inputs. Each later call may loop some times as long as that did.
  void limit_loops();

  // For the backend.
  static bool is_running();
  static void begin_call();
  static void count_loop_turn();

 private:
  Trial* outer_;
  int64_t turns_ = 0;
  int64_t most_turns_ = INT64_MAX;
};

}  // namespace jitney::verify
