// Makes it safe to call a model on generated inputs.
#pragma once

#include <cstdint>

namespace jitney::verify {

// While a Trial lives, TorchScript calls on this thread neither print nor save files, and a call
// fails if its loops run too many iterations: a `while` that ends on real data may never end on
// generated data.
class Trial {
 public:
  Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  // Call this after a call on real inputs. Each later call may run a fixed multiple of that call's
  // iterations.
  void limit_loops();

  // The TorchScript backend calls these.
  static bool is_running();
  static void begin_call();
  static void count_loop_turn();

 private:
  Trial* outer_;
  int64_t iterations_ = 0;
  int64_t max_iterations_ = INT64_MAX;
};

}  // namespace jitney::verify
