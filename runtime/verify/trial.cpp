#include "runtime/verify/trial.h"

#include <stdexcept>

namespace jitney::verify {
namespace {

constexpr int64_t kIterationFactor = 20;
constexpr int64_t kExtraIterations = 500;

thread_local Trial* current = nullptr;

}  // namespace

Trial::Trial() : outer_(current) {
  if (outer_ != nullptr) max_iterations_ = outer_->max_iterations_;
  current = this;
}

Trial::~Trial() { current = outer_; }

void Trial::limit_loops() { max_iterations_ = kIterationFactor * iterations_ + kExtraIterations; }

bool Trial::is_running() { return current != nullptr; }

void Trial::begin_call() {
  if (current != nullptr) current->iterations_ = 0;
}

void Trial::count_loop_turn() {
  if (current != nullptr && ++current->iterations_ > current->max_iterations_) {
    throw std::runtime_error("a loop does not end on these made-up inputs");
  }
}

}  // namespace jitney::verify
