// Collects the steps of the calls that this thread makes.
#pragma once

#include <utility>

#include "jitney/plan_step.h"

namespace jitney {

// Records for as long as it lives.
class StepRecorder {
 public:
  StepRecorder() : outer_(std::exchange(current_, this)) {}
  StepRecorder(const StepRecorder&) = delete;
  StepRecorder& operator=(const StepRecorder&) = delete;
  ~StepRecorder() { current_ = outer_; }

  // Nothing is recorded while one lives.
  class Pause {
   public:
    Pause() : paused_(std::exchange(current_, nullptr)) {}
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { current_ = paused_; }

   private:
    StepRecorder* paused_;
  };

  // Null if nothing records.
  static StepRecorder* current() { return current_; }

  std::vector<PlanStep> steps;

 private:
  static inline thread_local StepRecorder* current_ = nullptr;
  StepRecorder* outer_;
};

}  // namespace jitney
