#include "runtime/engine/program/specializer.h"

#include <unordered_map>

#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

using Result = Lowering::Result;

// Only loops over sizes are unrolled. The host runs the others, and each turn reuses one plan.
constexpr int64_t kMaxUnrolledTurns = 64;

bool is_contiguous(const Value& value) {
  if (const auto* list = std::get_if<ListPtr>(&value)) {
    return std::ranges::all_of((*list)->items, is_contiguous);
  }
  if (const auto* constant = std::get_if<ConstantPtr>(&value)) {
    return (*constant)->strides == contiguous_strides((*constant)->sizes);
  }
  Node* const* node = std::get_if<Node*>(&value);
  const op::Input* input = node == nullptr ? nullptr : (*node)->as<op::Input>();
  // A computed tensor comes from an instruction that keeps its strides too.
  return input == nullptr || input->strides == contiguous_strides((*node)->sizes);
}

class HostArguments : public Arguments {
 public:
  HostArguments(Graph& graph, std::span<const Value> values, Host& host,
                const Instruction& instruction)
      : Arguments(graph, values), host_(host), instruction_(instruction) {}

  std::vector<Value> evaluate(std::span<const Value> values) override {
    return host_.evaluate(instruction_, values);
  }

 private:
  Host& host_;
  const Instruction& instruction_;
};

class Specializer {
 public:
  Specializer(const Program& program, Host& host, std::unordered_map<int, Value>& received,
              Graph& graph)
      : program_(program), host_(host), received_(received), graph_(graph) {}

  void run(const Instruction& instruction) {
    require(instruction.refusal == nullptr, instruction.refusal);
    switch (instruction.kind) {
      case Instruction::Kind::branch:
        return run_branch(instruction);
      case Instruction::Kind::loop:
        return run_loop(instruction);
      default:
        return assign(instruction.outputs, run_operation(instruction));
    }
  }

  const Value& get(int slot) {
    if (const std::optional<Value>& constant = program_.slots[slot].constant) return *constant;
    if (const auto found = values_.find(slot); found != values_.end()) return found->second;
    if (!received_.contains(slot)) received_.emplace(slot, host_.read(slot, graph_));
    return received_.at(slot);
  }

 private:
  std::vector<Value> get(std::span<const int> slots) {
    std::vector<Value> values(slots.size());
    // From the last, so that an index which must be refused is met before its long list is read.
    for (size_t i = slots.size(); i-- > 0;) values[i] = get(slots[i]);
    return values;
  }

  void assign(std::span<const int> slots, std::vector<Value> values) {
    require(slots.size() == values.size());
    for (size_t i = 0; i < slots.size(); ++i) values_[slots[i]] = std::move(values[i]);
  }

  template <class T>
  static T scalar(const Value& value) {
    require(std::holds_alternative<T>(value));
    return std::get<T>(value);
  }

  std::vector<Value> run_block(const Block& block) {
    for (const Instruction& instruction : block.instructions) run(instruction);
    return get(block.results);
  }

  void run_branch(const Instruction& branch) {
    assign(branch.outputs, run_block(branch.blocks[scalar<bool>(get(branch.inputs[0])) ? 0 : 1]));
  }

  // The state is the condition and then the carried values. In a turn, the counter replaces the
  // condition.
  void run_loop(const Instruction& loop) {
    constexpr const char* kReason = "it is a loop, whose body is compiled by itself";
    const auto turns = scalar<int64_t>(get(loop.inputs[0]));
    require(turns <= kMaxUnrolledTurns, kReason);
    std::vector<Value> state = get(std::span(loop.inputs).subspan(1));
    const size_t operations = operations_;
    for (int64_t turn = 0; turn < turns && scalar<bool>(state[0]); ++turn) {
      state[0] = turn;
      assign(loop.blocks[0].parameters, std::move(state));
      state = run_block(loop.blocks[0]);
      require(operations_ == operations, kReason);
    }
    state.erase(state.begin());
    assign(loop.outputs, std::move(state));
  }

  std::vector<Value> run_operation(const Instruction& instruction) {
    const Lowering* lowering = instruction.lowering;
    const bool is_structural = lowering != nullptr && lowering->result == Result::structure;
    // Reading a list that grows outside would make a new segment for each length.
    if (is_structural && (lowering->names == "append.t" || lowering->names == "len.t")) {
      const int list = instruction.inputs[0];
      require(values_.contains(list) || program_.slots[list].constant, "it uses a list of torch's");
    }
    const std::vector<Value> inputs = get(instruction.inputs);
    if (!is_structural && std::ranges::none_of(inputs, holds_unknown)) {
      require(instruction.is_foldable, "its result may be written to, or its strides observed");
      return host_.evaluate(instruction, inputs);
    }
    require(lowering != nullptr, "the engine has no such operator");
    if (instruction.keeps_strides && !is_structural && lowering->result != Result::contiguous) {
      require(lowering->result == Result::like_first
                  ? is_contiguous(inputs[0])
                  : lowering->result == Result::like_inputs &&
                        std::ranges::all_of(inputs, is_contiguous),
              "the strides of its result are observed");
    }
    graph_.current_source = instruction.id;
    const size_t first_new = graph_.capacity();
    HostArguments arguments(graph_, inputs, host_, instruction);
    Value result = lowering->lower(arguments);
    if (!is_structural) ++operations_;
    if (instruction.outputs.size() != 1 || lowering->unpacks)
      return std::get<ListPtr>(result)->items;
    if (Node** node = std::get_if<Node*>(&result);
        node != nullptr && !is_structural && lowering->result != Result::view) {
      check_in_place(instruction, inputs[0], **node);
      // A new tensor needs a node of its own, since the host may later write to it.
      if (std::cmp_less((*node)->id, first_new) || (*node)->is<op::Literal, op::Scalar>()) {
        *node = graph_.add(op::Reshape{}, {*node}, (*node)->sizes, (*node)->dtype);
      }
    }
    return {std::move(result)};
  }

  static void check_in_place(const Instruction& instruction, const Value& target,
                             const Node& node) {
    require(!instruction.is_in_place || (node.sizes == Arguments::sizes_of(target) &&
                                         node.dtype == Arguments::dtype_of(target)));
  }

  const Program& program_;
  Host& host_;
  std::unordered_map<int, Value>& received_;
  Graph& graph_;
  std::unordered_map<int, Value> values_;
  size_t operations_ = 0;  // On tensors.
};

void collect_outputs(const Value& value, Graph& graph) {
  if (const auto* list = std::get_if<ListPtr>(&value)) {
    for (const Value& item : (*list)->items) collect_outputs(item, graph);
  } else if (Node* const* node = std::get_if<Node*>(&value)) {
    if ((*node)->is<op::Input>() || std::exchange((*node)->uses, 1) != 0) return;
    graph.outputs.push_back(*node);
  }
}

void collect_results(const Program& program, const Block& block, size_t begin,
                     Specializer& specializer, Specialization& to) {
  to.results.clear();
  to.graph.outputs.clear();
  for (size_t at = begin; at < to.end; ++at) {
    for (const int slot : block.instructions[at].outputs) {
      if (std::cmp_less(program.slots[slot].last_use, to.end)) continue;
      collect_outputs(to.results.emplace_back(slot, specializer.get(slot)).second, to.graph);
    }
  }
}

// An output would hold every copy of an expanded tensor, where torch's view takes no memory.
const Node* first_large_expansion(const Graph& graph) {
  constexpr int64_t kMaxCopiedElements = 1 << 16;
  const Node* first = nullptr;
  for (const Node* output : graph.outputs) {
    for (const Node* view = output; view->is<op::Reshape, op::Permute, op::Slice, op::Expand>();
         view = view->inputs[0]) {
      const bool is_large =
          output->sizes.product() - view->inputs[0]->sizes.product() > kMaxCopiedElements;
      if (view->is<op::Expand>() && is_large && (first == nullptr || view->id < first->id))
        first = view;
    }
  }
  return first;
}

}  // namespace

std::unique_ptr<Specialization> specialize(const Program& program, const Block& block, size_t begin,
                                           Host& host) {
  auto result = std::make_unique<Specialization>();
  Graph& graph = result->graph;
  result->end = block.instructions.size();
  std::unordered_map<int, Value> received;
  // Each further pass ends earlier than the last.
  for (;;) {
    Specializer specializer(program, host, received, graph);
    std::vector<int> first_nodes;  // For each position from `begin` on.
    size_t at = begin;
    try {
      for (; at < result->end; ++at) {
        first_nodes.push_back(static_cast<int>(graph.capacity()));
        specializer.run(block.instructions[at]);
      }
    } catch (const Refusal& refusal) {
      result->refusal = refusal.reason;
      result->end = at;
      // A branch or a loop that is refused midway may have changed a list.
      if (!block.instructions[at].blocks.empty()) continue;
    }
    collect_results(program, block, begin, specializer, *result);
    const Node* expansion = first_large_expansion(graph);
    if (expansion == nullptr) return result;
    result->refusal = "its result is a view that is far larger than its memory";
    result->end =
        begin + (std::ranges::upper_bound(first_nodes, expansion->id) - first_nodes.begin()) - 1;
  }
}

}  // namespace jitney::engine
