// What Model needs from whatever runs a file.
#pragma once

#include <ATen/core/function_schema.h>

#include <memory>

#include "jitney/model.h"
#include "metadata.h"

namespace jitney {

// One state over a backend's shared weights.
class Instance {
 public:
  virtual ~Instance() = default;

  // Takes checked arguments, and leaves their tensors unchanged. May be called from many threads
  // at once unless the model is stateful. A failure's message holds only its cause.
  virtual c10::IValue call(size_t method, std::vector<c10::IValue> arguments) = 0;
};

// Immutable once made, and outlives its instances.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const ModelInfo& info() const = 0;
  // `method` indexes info().methods.
  [[nodiscard]] virtual const c10::FunctionSchema& schema(size_t method) const = 0;
  // The signature and the example that the file declares.
  [[nodiscard]] virtual StoredMethod declared(size_t method) const = 0;
  // A result under the signature's names.
  [[nodiscard]] virtual NamedValues name_outputs(const c10::IValue& result) const = 0;
  // An instance in the saved state.
  [[nodiscard]] virtual std::unique_ptr<Instance> instantiate() const = 0;
};

}  // namespace jitney
