#include "runtime/backends/torchscript/constants.h"

#include <torch/csrc/jit/ir/constants.h>

#include "runtime/backends/torchscript/graphs.h"

namespace jitney::torchscript {
namespace {

constexpr std::string_view kLiftedPrefix = "<constant ";

}  // namespace

bool is_lifted_constant(std::string_view attribute) { return attribute.starts_with(kLiftedPrefix); }

void lift_constants(torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                    const std::set<const void*>& memory) {
  std::vector<std::pair<c10::IValue, std::string>> lifted;
  for (const MethodGraph& method : methods) {
    for (torch::jit::Node* node : nodes_of(*method.graph, /*subgraphs=*/false)) {
      if (node->kind() != c10::prim::Constant) continue;
      const c10::IValue value = torch::jit::toIValue(node->output()).value_or(c10::IValue());
      const auto listed = [&](const at::Tensor& x) { return memory.contains(memory_of(x)); };
      if (std::ranges::none_of(tensors_in(value), listed)) continue;
      auto known =
          std::ranges::find_if(lifted, [&](const auto& old) { return old.first.is(value); });
      if (known == lifted.end()) {
        known = lifted.insert(known, {value, c10::str(kLiftedPrefix, lifted.size(), ">")});
        module.register_attribute(known->second, c10::unshapedType(node->output()->type()), value);
      }
      const torch::jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(
          method.graph->insertGetAttr(method.graph->inputs()[0], known->second));
      node->destroy();
    }
  }
}

}  // namespace jitney::torchscript
