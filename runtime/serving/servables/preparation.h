// What happens once, before a model takes requests.
#pragma once

#include "jitney/service.h"

namespace jitney::batching {

// Warms the model up at several batch sizes, and decides whether its requests may be merged.
// Throws Error if it fails on its own example.
Deployed prepare(const Model& model, const QueueOptions& options);

}  // namespace jitney::batching
