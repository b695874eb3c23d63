// What the specializer knows of a program's value.
#pragma once

#include <string>

#include "runtime/engine/graph/graph.h"

namespace jitney::engine {

struct List;
using ListPtr = std::shared_ptr<List>;

// None, a number, text (also for a device), a list or tuple, a tensor with known elements, or a
// tensor of which only the sizes and the dtype are known.
using Value =
    std::variant<std::monostate, bool, int64_t, double, std::string, ListPtr, ConstantPtr, Node*>;

struct List {
  std::vector<Value> items;
  bool is_shared = false;  // It exists outside the segment, so the segment may not change it.
  int input = -1;          // If the segment received it, the host's index for it.
};

inline Value make_list(std::vector<Value> items) {
  return std::make_shared<List>(List{std::move(items)});
}

// Whether it is, or holds, a tensor whose elements are not known.
inline bool holds_unknown(const Value& value) {
  const auto* list = std::get_if<ListPtr>(&value);
  return list != nullptr ? std::ranges::any_of((*list)->items, holds_unknown)
                         : std::holds_alternative<Node*>(value);
}

}  // namespace jitney::engine
