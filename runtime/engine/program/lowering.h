// The allowlist: the operators that the engine can turn into graph nodes.
#pragma once

#include <map>
#include <span>
#include <string_view>

#include "runtime/engine/program/value.h"

namespace jitney::engine {

// An instruction's arguments, by position. Each accessor throws a Refusal on another kind of value.
class Arguments {
 public:
  Arguments(Graph& graph, std::span<const Value> values) : graph(graph), values_(values) {}
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  virtual ~Arguments() = default;

  [[nodiscard]] size_t size() const { return values_.size(); }
  [[nodiscard]] const Value& operator[](size_t i) const { return require(i < size()), values_[i]; }
  // An argument that is missing at the end counts as None.
  [[nodiscard]] bool is_none(size_t i) const {
    return i >= size() || std::holds_alternative<std::monostate>(values_[i]);
  }
  [[nodiscard]] bool flag(size_t i) const { return get<bool>((*this)[i]); }
  [[nodiscard]] int64_t integer(size_t i) const { return get<int64_t>((*this)[i]); }
  // A number, or a constant tensor with no dimensions.
  [[nodiscard]] double number(size_t i) const;
  [[nodiscard]] const std::string& text(size_t i) const { return get<std::string>((*this)[i]); }
  [[nodiscard]] const std::vector<Value>& list(size_t i) const {
    return get<ListPtr>((*this)[i])->items;
  }
  [[nodiscard]] Dims integers(size_t i) const;
  // A list of `count` integers, or of one that stands for them all.
  [[nodiscard]] Dims integers(size_t i, int count) const;
  [[nodiscard]] int64_t axis(size_t i, int rank) const { return wrap_axis(integer(i), rank); }

  // A float32 tensor.
  Node* floats(size_t i) { return floats((*this)[i]); }
  Node* floats(const Value& value);
  // A tensor of any dtype that the engine has.
  Node* tensor(size_t i) { return tensor((*this)[i]); }
  Node* tensor(const Value& value) { return converted(value, dtype_of(value)); }
  Node* mask(size_t i);
  // A number or a tensor, stored as `dtype` is. That must be of the value's kind or a later one.
  Node* converted(const Value& value, DType dtype);
  // For an operator's optional `dtype` argument.
  void require_float_result(size_t i) const;

  // A float32 constant of this rank, which is not empty.
  static const ConstantPtr& weight(const Value& value, int rank);
  // The elements of a float32 constant of these sizes, or none for None.
  static std::vector<float> parameter(const Value& value, const Dims& sizes);
  static const Dims& sizes_of(const Value& tensor);
  static DType dtype_of(const Value& tensor);
  static int64_t wrap_axis(int64_t axis, int rank);

  // Has the host run this instruction on `values`. Tensors with unknown elements get any.
  virtual std::vector<Value> evaluate(std::span<const Value> values) = 0;
  [[nodiscard]] std::span<const Value> values() const { return values_; }

  Graph& graph;
  // Whether a refused operator still runs, so that it pays to refuse what torch does faster.
  bool has_host = true;

 private:
  template <class T>
  static const T& get(const Value& value) {
    require(std::holds_alternative<T>(value));
    return std::get<T>(value);
  }

  Node* converted_number(const Value& value, DType dtype);

  std::span<const Value> values_;
};

struct Lowering {
  // What the operator's result is in torch.
  enum class Result : uint8_t {
    contiguous,   // New, and always contiguous.
    like_inputs,  // New, and contiguous if the tensors among the inputs are.
    like_first,   // New, and contiguous if the first input is.
    other,        // New, with other strides.
    view,         // It may share memory with an input.
    structure,    // Sizes, flags or containers. No elements are read, also of constants.
  };

  // Names with overloads, separated by spaces. The namespace is `aten` unless one is given.
  std::string_view names;
  Result result;
  // With several outputs, it returns a list of them.
  Value (*lower)(Arguments&);
  bool is_bit_exact = false;  // Whether the engine's result equals torch's in every bit.
  bool unpacks = false;       // Whether it returns a list of outputs even if there is only one.
};

class LoweringIndex {
 public:
  LoweringIndex(std::initializer_list<std::span<const Lowering>> tables);
  [[nodiscard]] const Lowering* find(std::string_view name) const;

 private:
  std::map<std::string_view, const Lowering*> by_name_;
};

// By a name such as "aten::add.Tensor". Null if the operator is not on the list.
const Lowering* find_lowering(std::string_view name);

// Whether it is a product, a convolution, attention or a recurrent layer.
bool is_layer(const Lowering& lowering);

// One for each file in lowerings/.
std::span<const Lowering> structure_lowerings();
std::span<const Lowering> view_lowerings();
std::span<const Lowering> copy_lowerings();
std::span<const Lowering> elementwise_lowerings();
std::span<const Lowering> product_lowerings();
std::span<const Lowering> convolution_lowerings();
std::span<const Lowering> resampling_lowerings();
std::span<const Lowering> reduction_lowerings();
std::span<const Lowering> normalization_lowerings();
std::span<const Lowering> attention_lowerings();
std::span<const Lowering> recurrent_lowerings();
std::span<const Lowering> quantized_lowerings();
std::span<const Lowering> own_operator_lowerings();

// Layers that several lowerings are made of.
Node* lower_linear(Arguments& a, Node* x, const Value& weight, const Value& bias);
Node* lower_layer_norm(Arguments& a, Node* x, const Dims& normalized, const Value& weight,
                       const Value& bias, double epsilon);
// One of `count` equal parts along an axis.
Node* equal_part(Graph& graph, Node* x, int64_t axis, int64_t index, int64_t count);

}  // namespace jitney::engine
