#include "runtime/engine/passes/passes.h"

namespace jitney::engine {
namespace {

using Kernel = kernels::Elementwise;

// A producer with fewer elements would be computed again for each copy that broadcasting makes.
bool can_merge(Node& node, Node& producer) {
  const auto* inner = producer.as<op::Elementwise>();
  return inner != nullptr && producer.sizes == node.sizes &&
         producer.uses == std::ranges::count(node.inputs, &producer) &&
         producer.inputs.size() + node.inputs.size() - 1 <= Kernel::kMaxInputs &&
         inner->instructions.size() + node.as<op::Elementwise>()->instructions.size() <=
             Kernel::kMaxInstructions;
}

// Puts the producer's instructions before the node's own, and lists each input once.
void merge(Node& node, Node& producer) {
  std::vector<Node*> inputs;
  std::vector<Kernel::Instruction> merged;
  const auto append = [&](Node& from) {
    const size_t first = merged.size();
    for (Node* input : from.inputs) --input->uses;
    for (Kernel::Instruction instruction : from.as<op::Elementwise>()->instructions) {
      for (int i = 0; i < kernels::operand_count(instruction.operation); ++i) {
        uint8_t& operand = instruction.operands[i];
        if (operand >= Kernel::kMaxInputs) {
          operand += first;
        } else if (Node* input = from.inputs[operand]; input == &producer) {
          operand = Kernel::kMaxInputs + first - 1;
        } else {
          operand = std::ranges::find(inputs, input) - inputs.begin();
          if (operand == inputs.size()) ++inputs.emplace_back(input)->uses;
        }
      }
      merged.push_back(instruction);
    }
  };
  append(producer);
  append(node);
  node.inputs = std::move(inputs);
  node.op = op::Elementwise{std::move(merged)};
}

}  // namespace

void fuse_elementwise(Graph& /*graph*/, Node& node) {
  while (node.is<op::Elementwise>()) {
    const auto found =
        std::ranges::find_if(node.inputs, [&](Node* input) { return can_merge(node, *input); });
    if (found == node.inputs.end()) return;
    merge(node, **found);
  }
}

}  // namespace jitney::engine
