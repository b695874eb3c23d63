// Separates a module's state from its weights.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <set>

namespace jitney::torchscript {

// An attribute of every module of one type.
using Attribute = std::pair<const c10::ClassType*, std::string>;
using Attributes = std::set<Attribute>;

struct AttributeValue {
  std::string path;  // "encoder.cache"
  Attribute attribute;
  c10::IValue value;
};

// The attributes of the module and of all its descendants, without the submodules themselves.
std::vector<AttributeValue> attributes_of(const torch::jit::Module& module);

// Where a module keeps an attribute: the module or descendant, and the index.
using Slot = std::pair<c10::intrusive_ptr<c10::ivalue::Object>, size_t>;
std::vector<Slot> slots_of(const torch::jit::Module& module, const Attributes& attributes);

std::vector<at::Tensor> tensors_in(const c10::IValue& value);

// An identifier that is equal for all tensors that share memory.
const void* memory_of(const at::Tensor& tensor);

// A module with its own copy of the `written` attributes, which shares all else with `module`.
// Tensors that share memory with a written one go on sharing it in the copy.
c10::IValue copy_state(const torch::jit::Module& module, const Attributes& written);

// A module whose parameters differ in their last bits, and which shares all else with `module`. It
// shows the rounding noise of a model whose inputs are integers.
torch::jit::Module with_perturbed_parameters(const torch::jit::Module& module);

// Those of the `candidates` whose tensors differ between a module and a copy of it.
Attributes changed_attributes(const torch::jit::Module& before, const torch::jit::Module& after,
                              const Attributes& candidates);

std::vector<std::string> attribute_paths(const torch::jit::Module& module,
                                         const Attributes& attributes);

// The bytes of all distinct tensors in the module's attributes and in its graphs' `constants`,
// where a frozen module keeps its weights.
int64_t weight_bytes(const torch::jit::Module& module, std::vector<c10::IValue> constants);

}  // namespace jitney::torchscript
