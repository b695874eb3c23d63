#include "backends/torchscript/faster.h"

#include <algorithm>

#include "backends/torchscript/graphs.h"

namespace jitney::torchscript {

void use_faster_operators(const torch::jit::Module& module) {
  // A scripted autocast block knows the operators to cast by their names.
  const auto casts = [](const torch::jit::Function* function) {
    return function->qualname().qualifiedName().find("autocast") != std::string::npos;
  };
  if (std::ranges::any_of(module._ivalue()->compilation_unit()->get_functions(), casts)) return;
  static const auto kLinear = c10::Symbol::fromQualString("jitney_runtime::linear");
  edit_nodes(module, [](torch::jit::Node* node) {
    if (node->kind() != c10::aten::linear || node->inputs().size() != 3) return;
    node->replaceWithNewSymbol(kLinear);
    node->destroy();
  });
}

}  // namespace jitney::torchscript
