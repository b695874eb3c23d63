// LSTM and GRU layers and cells.
#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

using Cell = kernels::Recurrence::Cell;

constexpr int64_t kMaxHiddenSize = 4096;

struct Direction {
  Node* outputs;              // [steps, batch, hidden]
  std::vector<Node*> states;  // The last hidden state, and an LSTM's cell state: [1, batch, hidden]
};

// `x` is [steps, batch, features], and each state [1, batch, hidden]. `weights` are torch's: for
// the input, for the hidden state, and their two biases or None.
Direction run_direction(Arguments& a, Cell cell, bool reverse, Node* x, std::vector<Node*> states,
                        const std::array<Value, 4>& weights) {
  const ConstantPtr& weight = a.weight(weights[1], 2);
  const int64_t steps = x->sizes[0];
  const Dims state_sizes{1, x->sizes[1], weight->sizes[1]};
  Node* gates = lower_linear(a, x, weights[0], weights[2]);
  require(state_sizes[2] <= kMaxHiddenSize, "its sums are too long");
  require(weight->sizes[0] == kernels::Recurrence::gate_count(cell) * state_sizes[2] &&
          gates->sizes[2] == weight->sizes[0]);
  for (const Node* state : states) require(state->sizes == state_sizes);
  states.insert(states.begin(), gates);
  const bool is_lstm = cell == Cell::lstm;
  Node* all = a.graph.add(
      op::Recurrence{cell, reverse, weight, a.parameter(weights[3], weight->sizes.first(1))},
      std::move(states), state_sizes.with(0, is_lstm ? steps + 1 : steps));
  // Each result is a tensor of its own, even if there is only one step.
  const auto rows = [&](int64_t start, int64_t count) {
    return a.graph.add(op::Slice{0, start, 1}, {all}, state_sizes.with(0, count));
  };
  Direction direction{rows(0, steps), {rows(reverse ? 0 : steps - 1, 1)}};
  if (is_lstm) direction.states.push_back(rows(steps, 1));
  return direction;
}

// Argument 1 is a list of two states for an LSTM, and one state for a GRU.
std::vector<Node*> initial_states(Arguments& a, Cell cell) {
  if (cell == Cell::gru) return {a.floats(1)};
  require(a.list(1).size() == 2);
  return {a.floats(a.list(1)[0]), a.floats(a.list(1)[1])};
}

template <Cell Kind>
Value recurrent_layers(Arguments& a) {
  Graph& g = a.graph;
  const std::vector<Value>& weights = a.list(2);
  const int64_t per_direction = a.flag(3) ? 4 : 2;
  const int64_t layers = a.integer(4);
  const int64_t directions = a.flag(7) ? 2 : 1;
  require(!a.flag(6) || a.number(5) == 0, "it has dropout");
  require(layers > 0 && layers <= std::ssize(weights) &&
              std::ssize(weights) == layers * directions * per_direction,
          "it has projections");
  const std::vector<Node*> initial = initial_states(a, Kind);
  for (const Node* state : initial)
    require(state->rank() == 3 && state->sizes[0] == layers * directions);
  Node* x = a.floats(0);
  require(x->rank() == 3);
  if (a.flag(8)) x = g.transpose(x, 0, 1);
  std::vector<std::vector<Node*>> final_states(initial.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::vector<Node*> outputs;
    for (int64_t index = layer * directions; index < (layer + 1) * directions; ++index) {
      std::array<Value, 4> own;
      std::copy_n(weights.begin() + index * per_direction, per_direction, own.begin());
      std::vector<Node*> states = initial;
      for (Node*& state : states) state = g.slice(state, 0, index, 1);
      const Direction direction = run_direction(a, Kind, !outputs.empty(), x, states, own);
      outputs.push_back(direction.outputs);
      for (size_t i = 0; i < initial.size(); ++i) final_states[i].push_back(direction.states[i]);
    }
    x = directions == 1 ? outputs[0] : g.concat(outputs, 2);
  }
  std::vector<Value> results{a.flag(8) ? g.transpose(x, 0, 1) : x};
  for (std::vector<Node*>& parts : final_states)
    results.emplace_back(g.concat(std::move(parts), 0));
  return make_list(std::move(results));
}

template <Cell Kind>
Value recurrent_cell(Arguments& a) {
  const auto as_one_step = [&](Node* x) {
    require(x->rank() == 2);
    return a.graph.reshape(x, Dims{1} + x->sizes);
  };
  std::vector<Node*> states = initial_states(a, Kind);
  for (Node*& state : states) state = as_one_step(state);
  const Direction step =
      run_direction(a, Kind, false, as_one_step(a.floats(0)), states, {a[2], a[3], a[4], a[5]});
  std::vector<Value> results;
  results.reserve(step.states.size());
  for (Node* state : step.states)
    results.emplace_back(a.graph.reshape(state, state->sizes.from(1)));
  return Kind == Cell::gru ? results[0] : make_list(std::move(results));
}

// The guard that the host puts before an LSTM, whose own kernel does not check these sizes.
Value checked_lstm_input(Arguments& a) {
  const std::vector<Value>& weights = a.list(2);
  const Dims& input = a.sizes_of(a[0]);
  require(input.size() == 3 && weights.size() >= 2 && a.list(1).size() == 2);
  const Dims& hidden_weight = a.weight(weights[1], 2)->sizes;
  require(a.weight(weights[0], 2)->sizes[1] == input[2] &&
          hidden_weight[0] == 4 * hidden_weight[1]);
  const Dims expected{a.integer(3) * (a.flag(4) ? 2 : 1), input[a.flag(5) ? 0 : 1],
                      hidden_weight[1]};
  for (const Value& state : a.list(1)) require(a.sizes_of(state) == expected);
  return a[0];
}

}  // namespace

std::span<const Lowering> recurrent_lowerings() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"lstm.input", other, recurrent_layers<Cell::lstm>},
      {"gru.input", other, recurrent_layers<Cell::gru>},
      {"lstm_cell", like_inputs, recurrent_cell<Cell::lstm>},
      {"gru_cell", like_inputs, recurrent_cell<Cell::gru>},
      {"jitney_runtime::checked_lstm_input", structure, checked_lstm_input},
  };
  return table;
}

}  // namespace jitney::engine
