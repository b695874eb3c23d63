// The operators of a .jitney file: the engine's allowlist, and stand-ins for the small ones that it
// leaves to torch where there is a torch.
#pragma once

#include "runtime/engine/program/lowering.h"

namespace jitney::engine::standalone {

struct Operator {
  const Lowering* lowering = nullptr;
  bool writes = false;        // The lowering's result replaces the elements of the first input.
  bool reads_number = false;  // It needs the value of its first input, a tensor of one element.
  bool reads_sizes = false;   // It needs only the sizes and the dtype of its first input.
};

// By a name such as "aten::add_.Tensor". Its lowering is null if there is no such operator.
Operator find_operator(std::string_view name);

class CallArguments : public Arguments {
 public:
  CallArguments(Graph& target, std::span<const Value> values) : Arguments(target, values) {
    has_host = false;
  }
  std::vector<Value> evaluate(std::span<const Value>) override {
    require(false, "only torch can compute it");
    return {};
  }
};

// Lowers one operator as a part of another. `Hosted` skips this folder's version of it.
enum class Version : uint8_t { own, hosted };
Value call(const Arguments& a, std::string_view name, const std::vector<Value>& values,
           Version version = Version::own);

// One for each file in this folder.
std::span<const Lowering> number_operators();
std::span<const Lowering> list_operators();
std::span<const Lowering> factory_operators();
std::span<const Lowering> tensor_operators();
std::span<const Lowering> composite_operators();
std::span<const Lowering> sorting_operators();

}  // namespace jitney::engine::standalone
