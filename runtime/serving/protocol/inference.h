// The inference route, from a request's body to its place in a queue.
#pragma once

#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/protocol/responses.h"
#include "runtime/serving/scheduling/memory_budget.h"
#include "runtime/serving/scheduling/worker_pool.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::protocol {

// A larger body would take the I/O thread about a millisecond, and is decoded on another. So only
// requests up to this size are certain to be queued in the order of their arrival.
constexpr size_t kMaxInlineBody = size_t{256} << 10;
// What a queued request takes besides its tensors.
constexpr size_t kRequestOverhead = 2048;
// All the headers that InferenceRoute reads.
constexpr const char* kInferenceHeaders[] = {"Accept-Encoding", "Content-Encoding", "Content-Type",
                                             kJsonLengthHeader};

struct InferenceRoute {
  const ServerOptions& options;
  serving::Scheduler& scheduler;
  WorkerPool& decoders;
  const std::shared_ptr<serving::MemoryBudget>& budget;
  serving::Dispatcher& dispatcher;

  // Decodes and queues the request. The exchange is always answered, also on failure.
  void accept(std::shared_ptr<const serving::Servable> served, bool names_version, Request request,
              Exchange exchange) const;
};

}  // namespace jitney::protocol
