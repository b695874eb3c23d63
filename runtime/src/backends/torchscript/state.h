// Separates a module's state from its weights.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <set>

namespace jitney::torchscript {

// An attribute of every module of one type.
using Attribute = std::pair<const c10::ClassType*, std::string>;
using Attributes = std::set<Attribute>;

// A module with its own copy of the `written` attributes, which shares all else with `module`.
// Tensors that share memory with a written one go on sharing it in the copy.
c10::IValue copy_state(const torch::jit::Module& module, const Attributes& written);

// "encoder.cache"
std::vector<std::string> attribute_paths(const torch::jit::Module& module,
                                         const Attributes& attributes);

// A frozen module has its weights among its graphs' `constants`.
int64_t weight_bytes(const torch::jit::Module& module, std::vector<c10::IValue> constants);

}  // namespace jitney::torchscript
