// The inference route, from a request's body to its place in a queue.
#pragma once

#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/scheduling/worker_pool.h"
#include "runtime/serving/servables/catalog.h"

namespace jitney::protocol {

struct InferenceRoute {
  const ServerOptions& options;
  serving::Scheduler& scheduler;
  WorkerPool& decoders;  // Decodes the bodies that would block the I/O thread for too long.

  // Decodes and queues the request. The exchange is always answered, also on failure.
  void accept(std::shared_ptr<const serving::Servable> served, Request request,
              Exchange exchange) const;
};

}  // namespace jitney::protocol
