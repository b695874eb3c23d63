#include "runtime/verify/trial.h"

#include <stdexcept>

namespace jitney::verify {
namespace {

constexpr int64_t kTurnsFactor = 20;
constexpr int64_t kExtraTurns = 500;

thread_local Trial* current = nullptr;

}  // namespace

Trial::Trial() : outer_(current) {
  if (outer_ != nullptr) most_turns_ = outer_->most_turns_;
  current = this;
}

Trial::~Trial() { current = outer_; }

void Trial::limit_loops() { most_turns_ = kTurnsFactor * turns_ + kExtraTurns; }

bool Trial::is_running() { return current != nullptr; }

void Trial::begin_call() {
  if (current != nullptr) current->turns_ = 0;
}

void Trial::count_loop_turn() {
  if (current != nullptr && ++current->turns_ > current->most_turns_) {
    throw std::runtime_error("a loop does not end on these made-up inputs");
  }
}

}  // namespace jitney::verify
