// What Model needs from whatever runs a file.
#pragma once

#include <ATen/core/function_schema.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "jitney/model.h"
#include "runtime/backends/metadata.h"

namespace jitney {

// One state over a backend's shared weights.
class Instance {
 public:
  virtual ~Instance() = default;

  // Takes checked arguments, and leaves their tensors unchanged. May be called from many threads
  // at once unless the model is stateful. A failure's message holds only its cause.
  virtual c10::IValue call(size_t method, std::vector<c10::IValue> arguments) = 0;

  // Another instance, in the state that this one has now.
  [[nodiscard]] virtual std::unique_ptr<Instance> clone() const = 0;
};

// Outlives its instances. Any thread may use it.
class Backend {
 public:
  virtual ~Backend() = default;

  // A first call may add to what is known. Every version stays valid as long as the backend.
  [[nodiscard]] const ModelInfo& info() const { return *info_.load(std::memory_order_acquire); }
  template <class F>
  void amend_info(const F& amend) const {
    const std::scoped_lock lock(amending_);
    amend(infos_.emplace_back(info()));
    info_.store(&infos_.back(), std::memory_order_release);
  }

  // Whether each stream needs an instance of its own. Once false, it stays so.
  [[nodiscard]] virtual bool separates_streams() const { return !info().state.empty(); }
  // `method` indexes info().methods.
  [[nodiscard]] virtual const c10::FunctionSchema& schema(size_t method) const = 0;
  // The signature and the example that the file declares.
  [[nodiscard]] virtual StoredMethod declared(size_t method) const = 0;
  // A result under the signature's names.
  [[nodiscard]] virtual NamedValues name_outputs(const c10::IValue& result) const = 0;
  // An instance in the saved state.
  [[nodiscard]] virtual std::unique_ptr<Instance> instantiate() const = 0;

 private:
  mutable std::mutex amending_;
  mutable std::deque<ModelInfo> infos_ = std::deque<ModelInfo>(1);
  mutable std::atomic<const ModelInfo*> info_ = &infos_.front();
};

}  // namespace jitney
