#include "runtime/engine/standalone/tracer.h"

#include <cstring>

#include "runtime/engine/plan/plan.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/known.h"

namespace jitney::engine::standalone {
namespace {

constexpr int64_t kMaxSteps = 1'000'000;
constexpr size_t kMaxNodes = 500'000;

Value with_own_lists(const Value& value) {
  const auto* list = std::get_if<ListPtr>(&value);
  if (list == nullptr) return value;
  auto copy = std::make_shared<List>(**list);
  for (Value& item : copy->items) item = with_own_lists(item);
  return copy;
}

Value lower(const Lowering& lowering, Graph& graph, std::vector<Value> inputs) {
  try {
    CallArguments arguments(graph, inputs);
    return lowering.lower(arguments);
  } catch (const Refusal&) {
    // Beside torch, a constant with no dimensions may be a number in disguise. In a file it is a
    // tensor, as a node is.
    const auto is_scalar = [](const Value& value) {
      return std::holds_alternative<ConstantPtr>(value) && std::get<ConstantPtr>(value)->scalar;
    };
    if (std::ranges::none_of(inputs, is_scalar)) throw;
    for (Value& input : inputs) {
      if (is_scalar(input)) input = graph.literal(std::get<ConstantPtr>(input));
    }
    return lower(lowering, graph, std::move(inputs));
  }
}

// A node that nothing else stands for, and that can be a graph's output.
Node* own_node(Graph& graph, const Value& tensor) {
  const auto* constant = std::get_if<ConstantPtr>(&tensor);
  Node* x =
      CallArguments(graph, {}).tensor(constant == nullptr ? tensor : graph.literal(*constant));
  return graph.add(op::Reshape{}, {x}, x->sizes, x->dtype);
}

[[noreturn]] void refuse_statement(const Statement& statement, std::span<const Value> inputs,
                                   std::string_view reason) {
  std::string text = statement.name;
  if (!statement.source.empty()) text += " at " + statement.source;
  int shown = 0;
  for (const Value& input : inputs) {
    for_each_tensor(input, [&](const Value& x) {
      if (++shown > 4) return;
      text += shown == 1 ? " of " : " and ";
      text += describe(Arguments::dtype_of(x), Arguments::sizes_of(x));
    });
  }
  throw Failure(JITNEY_REFUSED, text.append(" is refused, since ").append(reason));
}

}  // namespace

Tracer::Tracer(const Model& model, int64_t max_bytes, RunGraph run_graph)
    : model_(model),
      spare_bytes_(max_bytes),
      run_graph_(std::move(run_graph)),
      frame_(model.slot_count + model.state_names.size()) {
  std::ranges::transform(model.constants, frame_.begin(), with_own_lists);
}

Node* Tracer::add_register(DType dtype, const Dims& sizes) {
  const Dims strides = sizes.product() == 0 ? sizes : contiguous_strides(sizes);
  return graph_->add(op::Input{registers_++, strides}, {}, sizes, dtype);
}

Tracer::Result Tracer::trace(std::vector<Value> inputs, std::vector<Value> state) {
  std::ranges::move(state, this->state().begin());
  assign(model_.body.parameters, std::move(inputs));
  Result result{run_body(model_.body), {this->state().begin(), this->state().end()}};
  if (model_.writes_in_place) check_state_is_separate();
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    Value& output = result.outputs[i];
    if (!is_tensor(output)) output = tensor_of(output, model_.outputs[i].dtype);
  }
  for (Value& value : result.state) value = with_own_lists(value);
  for (std::vector<Value>* values : {&result.outputs, &result.state}) {
    for (Value& value : *values) {
      for_each_tensor(value, [&](Value& x) {
        if (Arguments::sizes_of(x).product() > 0) x = own_node(*graph_, x);
      });
    }
  }
  return result;
}

// The next call would get them as two tensors, and a write to one would miss the other.
void Tracer::check_state_is_separate() {
  std::vector<Value> seen;
  for (const Value& value : state()) {
    for_each_tensor(value, [&](const Value& x) {
      if (Arguments::sizes_of(x).product() == 0) return;
      require(std::ranges::none_of(seen,
                                   [&](const Value& y) { return aliases_.may_share_memory(x, y); }),
              "two tensors of its state share memory, and it writes in place");
      seen.push_back(x);
    });
  }
}

std::vector<Value> Tracer::get(std::span<const int> slots) const {
  std::vector<Value> values(slots.size());
  std::ranges::transform(slots, values.begin(), [&](int slot) { return frame_[slot]; });
  return values;
}

void Tracer::assign(std::span<const int> slots, std::vector<Value> values) {
  require(slots.size() == values.size(), "a list has another length than it is unpacked to");
  for (size_t i = 0; i < slots.size(); ++i) frame_[slots[i]] = std::move(values[i]);
}

void Tracer::release(std::span<const int> slots) {
  for (const int slot : slots) frame_[slot] = {};
}

std::vector<Value> Tracer::run_body(const Body& body) {
  require(++steps_ <= kMaxSteps, "the call takes over a million steps");
  for (const Statement& statement : body.statements) run(statement);
  std::vector<Value> results = get(body.results);
  release(body.last_reads);
  return results;
}

void Tracer::run(const Statement& statement) {
  using Kind = Statement::Kind;
  std::vector<Value> inputs;
  try {
    require(++steps_ <= kMaxSteps && graph_->capacity() <= kMaxNodes,
            "the call takes over a million steps, or half a million operations");
    if (statement.kind == Kind::branch) {
      const bool condition = CallArguments(*graph_, {&frame_[statement.inputs[0]], 1}).flag(0);
      assign(statement.outputs, run_body(statement.bodies[condition ? 0 : 1]));
    } else if (statement.kind == Kind::loop) {
      run_loop(statement);
    } else if (statement.kind == Kind::get_state) {
      frame_[statement.outputs[0]] = state()[statement.state];
    } else if (statement.kind == Kind::set_state) {
      state()[statement.state] = frame_[statement.inputs[0]];
    } else {
      inputs = get(statement.inputs);
      release(statement.last_reads);
      Value result = run_operation(statement, inputs);
      if (statement.outputs.size() == 1 && !statement.op.lowering->unpacks) {
        frame_[statement.outputs[0]] = std::move(result);
      } else if (!statement.outputs.empty() || statement.op.lowering->unpacks) {
        assign(statement.outputs, CallArguments(*graph_, {&result, 1}).list(0));
      }
    }
    release(statement.last_reads);
  } catch (const Refusal& refusal) {
    refuse_statement(statement, inputs, refusal.reason);
  }
}

// A turn takes the counter and the carried values, and gives the condition and the next ones.
void Tracer::run_loop(const Statement& loop) {
  std::vector<Value> values = get(loop.inputs);
  const int64_t turns = CallArguments(*graph_, values).integer(0);
  values.erase(values.begin());
  for (int64_t turn = 0; turn < turns && CallArguments(*graph_, values).flag(0); ++turn) {
    values[0] = turn;
    assign(loop.bodies[0].parameters, std::move(values));
    values = run_body(loop.bodies[0]);
  }
  values.erase(values.begin());
  assign(loop.outputs, std::move(values));
}

Value Tracer::run_operation(const Statement& statement, std::vector<Value>& inputs) {
  const Operator& op = statement.op;
  const Lowering::Result kind = op.lowering->result;
  if (op.reads_number) {
    require(inputs.size() == 1 && Arguments::sizes_of(inputs[0]).product() == 1,
            "the tensor does not have exactly one element");
    if (Node** node = std::get_if<Node*>(inputs.data())) {
      Node* number = *node;
      inputs.clear();  // The cut ends the graph that it lies in.
      inputs.emplace_back(cut(number));
    }
  }
  if (kind == Lowering::Result::structure) return lower(*op.lowering, *graph_, inputs);
  const bool is_known = op.reads_sizes || std::ranges::none_of(inputs, holds_unknown);
  Value result =
      is_known && !op.writes ? fold(statement, inputs) : lower(*op.lowering, *graph_, inputs);
  if (op.writes) {
    Node* fresh = own_node(*graph_, result);
    require(fresh->sizes == Arguments::sizes_of(inputs[0]) &&
            fresh->dtype == Arguments::dtype_of(inputs[0]));
    aliases_.write(*graph_, inputs[0], fresh, frame_);
    return fresh;
  }
  if (!model_.writes_in_place) return result;
  if (kind == Lowering::Result::view) {
    aliases_.add_view(statement, inputs, result);
  } else if (!is_known) {
    for_each_tensor(result, [&](Value& x) { x = own_node(*graph_, x); });
  }
  return result;
}

// Computes an operation on known tensors now, with a plan of its own.
Value Tracer::fold(const Statement& statement, std::vector<Value> inputs) {
  Graph graph;
  if (statement.op.reads_sizes) {
    require(!inputs.empty() && std::ranges::none_of(std::span(inputs).subspan(1), holds_unknown));
    inputs[0] = graph.add(op::Input{-1, {}}, {}, Arguments::sizes_of(inputs[0]),
                          Arguments::dtype_of(inputs[0]));
  }
  const bool is_view = statement.op.lowering->result == Lowering::Result::view;
  Value result = lower(*statement.op.lowering, graph, std::move(inputs));
  std::vector<std::shared_ptr<OwnedTensor>> tensors;
  std::vector<void*> outputs;
  const auto spend = [&](int64_t bytes) {
    require((spare_bytes_ -= bytes) >= 0, "it needs more memory than the stream's limit");
  };
  for_each_tensor(result, [&](Value& x) {
    const Dims& sizes = Arguments::sizes_of(x);
    if (std::holds_alternative<ConstantPtr>(x) && (is_view || sizes.product() == 0)) return;
    const Node* node = graph.outputs.emplace_back(own_node(graph, x));
    spend(bytes_of(node->dtype, sizes));
    x = tensors.emplace_back(std::make_shared<OwnedTensor>(node->dtype, sizes));
    outputs.push_back(tensors.back()->data());
  });
  if (tensors.empty()) return result;
  graph.remove_dead_nodes();
  const Plan plan(graph, cpu::active_isa());
  spend(plan.arena_bytes(1));
  spare_bytes_ += plan.arena_bytes(1);
  ArenaPool arenas;
  require(plan.run({}, outputs, arenas, {}), "an index or a divisor is out of range");
  for (const auto& tensor : tensors) describe_constant(*tensor, tensor->dtype, tensor->sizes);
  return result;
}

ConstantPtr Tracer::cut(Node* number) {
  const std::unique_ptr<Graph> old = std::exchange(graph_, std::make_unique<Graph>());
  old->outputs.push_back(own_node(*old, number));
  add_register(number->dtype, number->sizes);
  std::map<const void*, Node*> renamed;
  for (Value& value : frame_) {
    for_each_tensor(value, [&](Value& x) {
      Node** node = std::get_if<Node*>(&x);
      if (node == nullptr) return;
      auto [entry, is_new] = renamed.try_emplace(*node, nullptr);
      if (is_new && (*node)->is<op::Input>()) {
        entry->second = graph_->add((*node)->op, {}, (*node)->sizes, (*node)->dtype);
      } else if (is_new) {
        old->outputs.push_back(own_node(*old, *node));
        entry->second = add_register((*node)->dtype, (*node)->sizes);
      }
      *node = entry->second;
      renamed.try_emplace(*node, *node);  // A list that is held twice is visited twice.
    });
  }
  aliases_.rename(renamed);
  const auto known = std::make_shared<OwnedTensor>(number->dtype, number->sizes);
  std::memcpy(known->data(), run_graph_(*old), element_bytes(known->dtype));
  describe_constant(*known, known->dtype, known->sizes);
  return known;
}

}  // namespace jitney::engine::standalone
