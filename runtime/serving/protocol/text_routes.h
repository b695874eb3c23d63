// The routes of text_api.h, from a request's body to its place in a queue.
#pragma once

#include "runtime/serving/protocol/inference.h"
#include "runtime/serving/protocol/on_demand.h"
#include "runtime/serving/servables/snapshot.h"

namespace jitney::protocol {

struct TextRoutes {
  // Returns std::nullopt if it has moved the exchange to code that will answer it later.
  std::optional<Response> route(Request& request, Exchange& exchange) const;
  // Goes on with a request whose model has now been loaded on demand. Always answers it.
  void resume(Request request, Exchange exchange) const;

  InferenceRoute inference;
  const serving::Snapshot<serving::Catalog>& catalog;
  OnDemand& on_demand;
};

}  // namespace jitney::protocol
