// Gives in-place operators their meaning on a graph whose values never change. A write makes a new
// value, which takes the old one's place wherever the program still holds it.
#pragma once

#include <map>
#include <span>

#include "runtime/engine/standalone/model.h"

namespace jitney::engine::standalone {

// The address of a tensor's node or constant.
const void* identity_of(const Value& tensor);

class Aliases {
 public:
  // `result` may share memory with the first input.
  void add_view(const Statement& statement, std::span<const Value> inputs, const Value& result);
  // Gives `target` the elements of `fresh`. Throws a Refusal if `live` holds a tensor that may
  // share memory with it, other than those from which it was sliced.
  void write(Graph& graph, Value target, Node* fresh, std::span<Value> live);
  [[nodiscard]] bool may_share_memory(const Value& first, const Value& second) const;
  // For a new graph, in which each old node has become an input.
  void rename(const std::map<const void*, Node*>& inputs);

 private:
  // Evenly spaced positions along one axis of `whole`.
  struct Window {
    Value whole;
    int64_t axis, start, length, step;
  };
  struct Entry {
    Value tensor;  // Keeps its address from being used again.
    int memory;    // Equal for the tensors that may share it.
    std::optional<Window> window = std::nullopt;
    bool may_be_copy = false;  // In torch it may stand for two tensors, as after contiguous().
  };

  Entry& entry_of(const Value& tensor);

  std::map<const void*, Entry> entries_;
  int memories_ = 0;
};

}  // namespace jitney::engine::standalone
