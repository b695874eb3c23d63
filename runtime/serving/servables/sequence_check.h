// Checks whether the steps of different sequences can share a call of a stateful model.
#pragma once

#include "runtime/serving/scheduling/state_merging.h"

namespace jitney::serving {

// Finds the state's batch axes, runs several sequences alone and together, and compares every
// answer. `rows` are inputs of one row each. Throws InputError if the model fails on a batch, and
// Error with any other reason against merging.
StateLayout check_sequences(const Model& model, std::vector<NamedValues> rows);

}  // namespace jitney::serving
