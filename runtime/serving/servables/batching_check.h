// Checks, before a model takes requests, whether batching would change its answers.
#pragma once

#include "jitney/serving_options.h"
#include "runtime/model/padding.h"
#include "runtime/serving/scheduling/state_merging.h"

namespace jitney::serving {

struct BatchingPlan {
  Deployed decision;
  std::optional<Padding> padding = std::nullopt;       // If lengths may differ within a batch.
  std::shared_ptr<const StateLayout> state = nullptr;  // If sequences may share a batch.
};

// Warms the model up at several batch sizes, and decides whether its requests may be merged.
// Throws Error if it fails on its own example.
BatchingPlan warm_up_and_check_batching(const Model& model, const QueueOptions& options);

}  // namespace jitney::serving
