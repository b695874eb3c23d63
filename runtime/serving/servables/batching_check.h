// Checks, before a model takes requests, whether batching would change its answers.
#pragma once

#include "jitney/model.h"
#include "jitney/serving_options.h"

namespace jitney::serving {

// Warms the model up at several batch sizes, and decides whether its requests may be merged.
// Throws Error if it fails on its own example.
Deployed warm_up_and_check_batching(const Model& model, const QueueOptions& options);

}  // namespace jitney::serving
