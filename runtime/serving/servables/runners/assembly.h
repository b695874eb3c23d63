#pragma once

#include "runtime/serving/servables/runners/blueprint.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::serving {

// Gives `served` the runner that the blueprint describes. It has its names, its config and, for a
// model file, its endpoint already. `before` is the version that it follows, or null. Throws Error.
void attach_runner(Servable& served, const Blueprint& blueprint, const QueueOptions& queue,
                   const Servable* before, Dispatcher& dispatcher);

}  // namespace jitney::serving
