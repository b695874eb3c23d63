// A runner with a state and threads of its own: what the C interface and jitney_engine hand out.
#pragma once

#include "runtime/engine/standalone/runner.h"
#include "runtime/engine/standalone/thread_pool.h"

namespace jitney::engine::standalone {

class Stream {
 public:
  // As Destination::output.
  using Allocate = void* (*)(void* context, size_t index, DType dtype, const Dims& sizes);

  Stream(const std::shared_ptr<const Model>& loaded, int threads);

  // Returns false if an output had no room. The state changes only if it returns true.
  bool run(std::span<const InputTensor> inputs, Allocate allocate, void* context);
  void reset() { state_ = model->initial_state; }

  const std::shared_ptr<const Model> model;
  Runner runner;

 private:
  void look_ahead(std::span<const InputTensor> inputs, const cpu::Executor& executor);

  ThreadPool pool_;
  std::vector<int64_t> state_, next_state_;
};

// Runs the file's generated input, and throws Failure unless that gives the stored answer.
void check_stored_answer(const std::shared_ptr<const Model>& model);

}  // namespace jitney::engine::standalone
