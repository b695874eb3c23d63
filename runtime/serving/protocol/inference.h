// The inference route, from a request's body to its place in a queue.
#pragma once

#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/scheduling/worker_pool.h"
#include "runtime/serving/servables/catalog.h"

namespace jitney::protocol {

struct Intake {
  const ServerOptions& options;
  batching::Scheduler& scheduler;
  WorkerPool& decoders;  // For bodies that would hold the I/O thread up.

  // Answers in every case.
  void accept(std::shared_ptr<const serving::Served> served, Request request,
              Exchange exchange) const;
};

}  // namespace jitney::protocol
