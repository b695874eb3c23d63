// The interface between Model and the code that runs one file format.
#pragma once

#include <ATen/core/function_schema.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "jitney/loading.h"
#include "runtime/backends/metadata.h"

namespace jitney {

// One copy of a model's state. Instances share their backend's weights.
class Instance {
 public:
  virtual ~Instance() = default;

  // Takes checked arguments, and leaves their tensors unchanged. May be called from many threads
  // at once unless the model is stateful. A failure's message holds only its cause.
  virtual c10::IValue call(size_t method, std::vector<c10::IValue> arguments) = 0;

  // Returns a new instance with a copy of this instance's current state.
  [[nodiscard]] virtual std::unique_ptr<Instance> clone() const = 0;

  // As in Model.
  [[nodiscard]] virtual std::vector<c10::IValue> state() { return {}; }
  virtual void set_state(const std::vector<c10::IValue>& /*values*/) {}
};

// A loaded file. It outlives its instances, and is thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // A model's first call may amend the info. References to earlier versions stay valid as long as
  // the backend.
  [[nodiscard]] const ModelInfo& info() const { return *info_.load(std::memory_order_acquire); }
  template <class F>
  void amend_info(const F& amend) const {
    const std::scoped_lock lock(amending_);
    amend(infos_.emplace_back(info()));
    info_.store(&infos_.back(), std::memory_order_release);
  }

  // Whether each Model::stream() needs its own instance. It never changes from false to true.
  [[nodiscard]] virtual bool separates_streams() const { return !info().state.empty(); }
  // As in ProgramInfo.
  [[nodiscard]] virtual bool ties_dimensions() const { return true; }
  // As in Model.
  [[nodiscard]] virtual NamedValues parameters() const { return {}; }
  // `method` indexes info().methods.
  [[nodiscard]] virtual const c10::FunctionSchema& schema(size_t method) const = 0;
  // The signature and the example that the file declares.
  [[nodiscard]] virtual StoredMethod declared(size_t method) const = 0;
  // Null unless `jitney prepare` has stored a tokenizer.
  [[nodiscard]] virtual const StoredText* stored_text() const { return nullptr; }
  // Flattens a result into values under the signature's names.
  [[nodiscard]] virtual NamedValues name_outputs(const c10::IValue& result) const = 0;
  // Returns a new instance in the saved state.
  [[nodiscard]] virtual std::unique_ptr<Instance> instantiate() const = 0;
  // The same, for Model::perturbed().
  [[nodiscard]] virtual std::unique_ptr<Instance> instantiate_perturbed() const {
    return instantiate();
  }

 private:
  mutable std::mutex amending_;
  mutable std::deque<ModelInfo> infos_ = std::deque<ModelInfo>(1);
  mutable std::atomic<const ModelInfo*> info_ = &infos_.front();
};

}  // namespace jitney
