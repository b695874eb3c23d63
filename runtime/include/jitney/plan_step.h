// One row of Model::explain().
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jitney {

// A kernel call of the engine, or an operator that torch ran.
struct PlanStep {
  std::string kernel;         // The engine's kernel. Empty if torch ran the step.
  std::string reason;         // Why torch ran it. Empty if the engine did.
  std::string operator_name;  // The operator that it came from, such as "aten::linear".
  std::string source;         // Where the model calls that, such as "model.py:12". May be empty.
  std::vector<int64_t> sizes, strides;  // Of its result, if that is a tensor.
  int64_t multiply_adds = 0;            // Those of a direct product. 0 for other steps.
  double seconds = 0;
};

}  // namespace jitney
