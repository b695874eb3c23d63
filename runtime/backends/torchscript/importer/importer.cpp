#include "runtime/backends/torchscript/importer/importer.h"

#include "runtime/backends/torchscript/folding.h"
#include "runtime/backends/torchscript/importer/allowlist.h"
#include "runtime/backends/torchscript/importer/values.h"

namespace jitney::torchscript {
namespace {

using LoweringResult = engine::Lowering::Result;

bool holds_floats(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::FloatType || type->kind() == c10::TypeKind::NumberType ||
         std::ranges::any_of(type->containedTypes(), holds_floats);
}

bool holds_nested_lists(const c10::TypePtr& type, bool is_inside = false) {
  const bool is_list = type->kind() == c10::TypeKind::ListType;
  const bool is_container = is_list || type->kind() == c10::TypeKind::TupleType;
  return (is_list && is_inside) ||
         std::ranges::any_of(type->containedTypes(), [&](const c10::TypePtr& inner) {
           return holds_nested_lists(inner, is_inside || is_container);
         });
}

bool reads_only_sizes(const Node* node) {
  constexpr c10::Symbol kQueries[] = {c10::prim::dtype, c10::prim::device, c10::prim::layout};
  return is(node, {"size", "dim", "numel", "len"}) ||
         std::ranges::count(kQueries, node->kind()) > 0;
}

class Importer {
 public:
  Importer(ImportedMethod& method, const ImportSettings& settings, Weights& weights)
      : method_(method), settings_(settings), weights_(weights) {}

  engine::Block import_block(torch::jit::Block& source) {
    engine::Block block;
    const bool is_method = source.owningNode() == nullptr;
    for (const Value* value : source.inputs()) {
      // A model usually gets few different integers, such as a sample rate.
      const c10::TypePtr& type = value->type();
      block.parameters.push_back(
          define(value, block, !is_method || holds_tensors(type) || holds_floats(type)));
    }
    for (Node* node : source.nodes()) {
      if (node->kind() == c10::prim::Constant || node->kind() == c10::prim::Uninitialized) {
        define_constant(node);
      } else {
        block.instructions.push_back(import_node(node, block));
      }
    }
    for (const Value* value : source.outputs()) block.results.push_back(use(value));
    return block;
  }

 private:
  int define(const Value* value, const engine::Block& owner, bool varies) {
    const int slot = static_cast<int>(method_.slots.size());
    slots_.emplace(value, std::pair{slot, &owner});
    method_.slots.push_back(
        {.type = value->type(), .varies = varies || !settings_.effects.is_read_only(value)});
    method_.program.slots.push_back({std::nullopt, static_cast<int>(owner.instructions.size())});
    return slot;
  }

  // The instruction that is being imported, or that encloses it, is the next one of each open
  // block.
  int use(const Value* value) {
    const auto [slot, owner] = slots_.at(value);
    method_.program.slots[slot].last_use = static_cast<int>(owner->instructions.size());
    return slot;
  }

  void define_constant(Node* node) {
    const int slot = define(node->output(), no_block_, false);
    const c10::IValue& value = method_.slots[slot].constant.emplace(
        torch::jit::toIValue(node->output()).value_or(c10::IValue()));
    try {
      method_.program.slots[slot].constant = to_engine(
          value,
          [&](const c10::IValue& tensor) -> engine::Value {
            engine::require(TensorConstant::accepts(tensor.toTensor()));
            return weights_.constant(tensor.toTensor());
          },
          [](engine::List& list) { list.is_shared = true; });
    } catch (const engine::Refusal&) {
      return;  // Only torch can use it.
    }
  }

  engine::Instruction import_node(Node* node, const engine::Block& owner) {
    using Kind = engine::Instruction::Kind;
    engine::Instruction instruction{static_cast<int>(method_.operations.size())};
    method_.operations.emplace_back(node);
    if (node->kind() == c10::prim::If) instruction.kind = Kind::branch;
    if (node->kind() == c10::prim::Loop) instruction.kind = Kind::loop;
    for (const Value* input : node->inputs()) instruction.inputs.push_back(use(input));
    for (torch::jit::Block* block : node->blocks())
      instruction.blocks.push_back(import_block(*block));
    classify(node, instruction);
    const bool varies = results_vary(node, instruction);
    for (const Value* output : node->outputs())
      instruction.outputs.push_back(define(output, owner, varies));
    return instruction;
  }

  void classify(Node* node, engine::Instruction& instruction) const {
    const auto outputs = node->outputs();
    const bool is_written = !std::ranges::all_of(
        outputs, [&](const Value* value) { return settings_.effects.is_read_only(value); });
    const bool may_share = std::ranges::any_of(node->inputs(), [](const Value* value) {
      return holds_tensors(value->type()) || holds_nested_lists(value->type());
    });
    const engine::Lowering* lowering = lowering_of(node, settings_.bit_exact);
    const auto gives = [&](LoweringResult result) {
      return lowering != nullptr && lowering->result == result;
    };
    instruction.lowering = lowering;
    instruction.is_in_place = is_private_write(node);
    instruction.keeps_strides = std::ranges::any_of(
        outputs, [&](const Value* value) { return settings_.observed_strides.contains(value); });
    // A folded value is handed out as a copy, which shares nothing with the inputs.
    instruction.is_foldable = !may_share || (!is_written && !instruction.keeps_strides);
    if (!std::ranges::all_of(outputs,
                             [](const Value* value) { return is_engine_type(value->type()); })) {
      instruction.refusal = "its result is not a tensor, a number or a list";
    } else if (gives(LoweringResult::structure) ||
               instruction.kind != engine::Instruction::Kind::operation) {
      return;
    } else if (is_foreign(node)) {
      instruction.refusal = "it is a custom operator";
    } else if (!instruction.is_in_place && !is_pure(node)) {
      instruction.refusal = "it has an effect, such as a write that other tensors may see";
    } else if (gives(LoweringResult::view) && is_written) {
      instruction.refusal = "its result is a view that may be written to";
    } else if (node->kind() == c10::prim::GetAttr) {
      instruction.refusal = "it reads the model's state";
    }
  }

  [[nodiscard]] bool results_vary(Node* node, const engine::Instruction& instruction) const {
    const auto any_varies = [&](const std::vector<int>& slots) {
      return std::ranges::any_of(slots, [&](int slot) { return method_.slots[slot].varies; });
    };
    if (instruction.kind == engine::Instruction::Kind::branch) {
      return any_varies(instruction.blocks[0].results) || any_varies(instruction.blocks[1].results);
    }
    return !reads_only_sizes(node) &&
           (any_varies(instruction.inputs) || !is_pure(node) || node->kind() == c10::prim::GetAttr);
  }

  ImportedMethod& method_;
  const ImportSettings& settings_;
  Weights& weights_;
  const engine::Block no_block_;
  std::unordered_map<const Value*, std::pair<int, const engine::Block*>> slots_;
};

}  // namespace

int count_engine_layers(Graph& graph, bool bit_exact) {
  const auto is_layer = [&](const Node* node) {
    const engine::Lowering* lowering = lowering_of(node, bit_exact);
    return lowering != nullptr && engine::is_layer(*lowering);
  };
  return static_cast<int>(std::ranges::count_if(nodes_of(graph, /*subgraphs=*/false), is_layer));
}

std::unique_ptr<ImportedMethod> import_method(std::shared_ptr<Graph> graph,
                                              const ImportSettings& settings, Weights& weights) {
  for (Node* node : nodes_of(*graph, /*subgraphs=*/false)) {
    // The engine's results may have strides on which torch could not make the view. So a view that
    // torch refuses only at some sizes gives the reshaped tensor there.
    if (is(node, {"view", "view_as"}) && !settings.observed_strides.contains(node->input(0))) {
      rename(node, is(node, {"view"}) ? c10::aten::reshape : c10::aten::reshape_as);
    }
  }
  auto method = std::make_unique<ImportedMethod>();
  method->graph = std::move(graph);
  method->program.body = Importer(*method, settings, weights).import_block(*method->graph->block());
  return method;
}

}  // namespace jitney::torchscript
