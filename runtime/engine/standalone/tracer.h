// Turns one call of a model into graphs.
//
// It interprets the program with everything known but the elements of the tensors that follow from
// the inputs. So arithmetic on sizes, lists, branches and loops leave no trace. Where the program
// reads a number from such a tensor, the graph so far is cut off and run, and the trace goes on in
// a new graph, for that number.
#pragma once

#include <functional>

#include "runtime/engine/standalone/aliases.h"

namespace jitney::engine::standalone {

// Tensors pass between graphs in numbered registers, which are the indices of their input nodes.
class Tracer {
 public:
  // Runs a graph, whose outputs take the next registers, and returns the first output's memory.
  using RunGraph = std::function<const void*(Graph&)>;

  Tracer(const Model& model, int64_t max_bytes, RunGraph run_graph);

  // An input node for the next register.
  Node* add_register(DType dtype, const Dims& sizes);

  struct Result {
    std::vector<Value> outputs, state;
  };
  // Throws Failure.
  Result trace(std::vector<Value> inputs, std::vector<Value> state);

  // The last graph, which has no outputs yet.
  [[nodiscard]] Graph& graph() const { return *graph_; }

 private:
  [[nodiscard]] std::vector<Value> get(std::span<const int> slots) const;
  void assign(std::span<const int> slots, std::vector<Value> values);
  void release(std::span<const int> slots);
  [[nodiscard]] std::span<Value> state() { return std::span(frame_).subspan(model_.slot_count); }

  std::vector<Value> run_body(const Body& body);
  void run(const Statement& statement);
  void run_loop(const Statement& loop);
  Value run_operation(const Statement& statement, std::vector<Value>& inputs);
  Value fold(const Statement& statement, std::vector<Value> inputs);
  ConstantPtr cut(Node* number);
  void check_state_is_separate();

  const Model& model_;
  int64_t spare_bytes_;  // For the tensors that follow from constants.
  RunGraph run_graph_;
  std::unique_ptr<Graph> graph_ = std::make_unique<Graph>();
  std::vector<Value> frame_;  // The live slots, and then the state.
  Aliases aliases_;
  int registers_ = 0;
  int64_t steps_ = 0;
};

}  // namespace jitney::engine::standalone
