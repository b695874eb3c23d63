// Tensors whose values are known when a plan is compiled.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/engine/graph/dims.h"

namespace jitney::engine {

// Numbered as torch's ScalarType, whose other values may occur too.
enum class DType : int8_t { uint8 = 0, int64 = 4, float32 = 6, boolean = 11 };

class PackedWeights;

// The host implements this over its own tensors. It may free the values of a constant that has
// been packed, and restore them from `packings` when they are asked for again.
class Constant {
 public:
  Constant() = default;
  Constant(const Constant&) = delete;
  Constant& operator=(const Constant&) = delete;
  virtual ~Constant() = default;

  // The first element. The pointer is valid until the current compilation ends.
  [[nodiscard]] virtual const void* read() const { return pin(); }
  // The same, valid for as long as this object lives.
  [[nodiscard]] virtual const void* pin() const = 0;

  DType dtype = DType::float32;
  bool is_floating_point = true;
  Dims sizes, strides;
  std::optional<double> scalar;  // The value of a real tensor with no dimensions.
  // Shared by all plans. Only a compilation changes the list.
  std::vector<std::shared_ptr<const PackedWeights>> packings;
};

using ConstantPtr = std::shared_ptr<Constant>;

// A contiguous constant that the engine computed itself.
ConstantPtr make_constant(const Dims& sizes, std::vector<float> values);

// The elements of a float32 constant, in order.
std::vector<float> values_of(const Constant& constant);

}  // namespace jitney::engine
