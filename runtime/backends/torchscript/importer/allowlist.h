// Looks TorchScript's nodes up in the engine's allowlist.
#pragma once

#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/engine/program/lowering.h"

namespace jitney::torchscript {

// As in "aten::add.Tensor".
inline std::string overload_name(const Node* node, std::string name) {
  const c10::FunctionSchema* schema = node->kind().is_prim() ? nullptr : node->maybeSchema();
  const bool has_overload = schema != nullptr && !schema->overload_name().empty();
  return has_overload ? std::move(name) + "." + schema->overload_name() : name;
}

// For an in-place operator such as `add_`, the lowering of `add`. Otherwise null.
inline const engine::Lowering* pure_lowering_of_write(const Node* node) {
  const std::string_view name = node->kind().toQualString();
  if (!node->kind().is_aten() || !name.ends_with('_') || name.ends_with("__") ||
      node->outputs().size() != 1 || !is_tensor(node->output())) {
    return nullptr;
  }
  const engine::Lowering* lowering =
      engine::find_lowering(overload_name(node, std::string(name.substr(0, name.size() - 1))));
  const bool is_elementwise =
      lowering != nullptr && lowering->result == engine::Lowering::Result::like_inputs;
  return is_elementwise ? lowering : nullptr;
}

inline const engine::Lowering* lowering_of(const Node* node) {
  if (is_private_write(node)) return pure_lowering_of_write(node);
  return engine::find_lowering(overload_name(node, node->kind().toQualString()));
}

// The same, or null if only `bit_exact` lowerings may be used and this is not one.
inline const engine::Lowering* lowering_of(const Node* node, bool bit_exact) {
  const engine::Lowering* lowering = lowering_of(node);
  return lowering != nullptr && bit_exact && !lowering->is_bit_exact ? nullptr : lowering;
}

}  // namespace jitney::torchscript
