// Tensors whose elements are known while a call is traced.
#pragma once

#include "runtime/engine/plan/memory.h"
#include "runtime/engine/program/value.h"

namespace jitney::engine::standalone {

// A contiguous tensor in memory of its own.
class OwnedTensor : public Constant {
 public:
  OwnedTensor(DType type, const Dims& lengths);

  [[nodiscard]] const void* pin() const override { return memory_.data(); }
  [[nodiscard]] void* data() const { return memory_.data(); }

 private:
  FloatBuffer memory_;
};

// Sets the fields of a contiguous constant whose elements are in place.
void describe_constant(Constant& constant, DType dtype, const Dims& sizes);

// A boolean, an integer or a real.
Value read_element(DType dtype, const void* data, int64_t index = 0);
// As a real. Throws a Refusal for any other value than a number.
double real_of(const Value& number);

// From a number or from nested lists of numbers. By default the dtype follows from theirs.
ConstantPtr tensor_of(const Value& numbers, std::optional<DType> dtype = std::nullopt);

inline bool is_tensor(const Value& value) {
  return std::holds_alternative<Node*>(value) || std::holds_alternative<ConstantPtr>(value);
}

// Calls visit(tensor) on the value or on the tensors in its lists.
template <class V, class F>
void for_each_tensor(V& value, const F& visit) {
  if (const auto* list = std::get_if<ListPtr>(&value)) {
    for (V& item : (*list)->items) for_each_tensor(item, visit);
  } else if (is_tensor(value)) {
    visit(value);
  }
}

}  // namespace jitney::engine::standalone
