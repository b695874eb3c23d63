// The Open Inference Protocol's routes: request in, response out.
#pragma once

#include <map>

#include "batching/worker_pool.h"
#include "jitney/model.h"
#include "protocol/messages.h"

namespace jitney::protocol {

class Handler {
 public:
  // Throws Error if a model takes or returns what the protocol cannot carry.
  Handler(std::map<std::string, Model> models, WorkerPool& workers);

  // Decodes on this thread, and runs a model on a worker. Never throws.
  void handle(const Request& request, const Reply& reply) const;

 private:
  // Nothing if a worker will reply.
  std::optional<Response> route(const Request& request, const Reply& reply) const;

  std::map<std::string, Model> models_;
  WorkerPool& workers_;
};

}  // namespace jitney::protocol
