// A loaded .jitney file. Every index in it has been checked.
#pragma once

#include <mutex>

#include "ops/kernels/gemm/gemm.h"
#include "runtime/engine/standalone/container.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {

struct Statement;

// Values are referred to by their slots. The constants take the first ones.
struct Body {
  std::vector<int> parameters;
  std::vector<Statement> statements;
  std::vector<int> results;
  std::vector<int> last_reads;  // The slots that are dead once the results have been read.
};

struct Statement {
  enum class Kind : uint8_t { operation, branch, loop, get_state, set_state };

  Kind kind = Kind::operation;
  std::string name, source;
  Operator op = {};
  std::vector<int> inputs, outputs;
  std::vector<Body> bodies;     // As in TorchScript's prim::If and prim::Loop.
  size_t state = 0;             // Which value of the state it reads or assigns.
  std::vector<int> last_reads;  // The slots of its block that nothing reads after it.
};

struct Port {
  std::string name;
  bool is_number;  // It travels as a tensor of rank 0.
  DType dtype;
  std::optional<Dims> sizes;            // -1 for a free dimension.
  std::vector<std::string> dimensions;  // Their names, and "" for the others.
};

// Immutable, apart from what `compilation` guards. Any number of runners may share it.
struct Model {
  explicit Model(Container file);  // Throws Failure.

  Container container;
  std::vector<Port> inputs, outputs;
  std::vector<Value> constants;
  std::vector<std::string> state_names;
  std::vector<int64_t> initial_state;  // A block as state.h describes.
  Body body;
  size_t slot_count = 0;
  bool writes_in_place = false;
  kernels::Products products = kernels::Products::float32;

  // A generated input, torch's answer, and the largest error as a part of the largest value.
  std::vector<ConstantPtr> check_inputs, check_outputs;
  double check_tolerance = 0;

  // Held while a call is traced, which reads and packs the stored tensors.
  mutable std::mutex compilation;
};

}  // namespace jitney::engine::standalone
