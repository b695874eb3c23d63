// The Open Inference Protocol's routes.
#pragma once

#include "protocol/inference.h"
#include "serving/snapshot.h"

namespace jitney::protocol {

class Handler {
 public:
  explicit Handler(const ServerOptions& given);

  void handle(Request request, Reply reply);
  void stop();

  const ServerOptions options;
  const serving::Log log;
  serving::Snapshot<serving::Catalog> catalog;
  batching::Scheduler scheduler;
  std::atomic<bool> ready = true;

 private:
  using Path = std::vector<std::string>;

  // These give nothing if they have handed the exchange on.
  std::optional<Response> route(Request& request, Exchange& exchange);
  std::optional<Response> route_model(Path path, Request& request, Exchange& exchange);
  std::optional<Response> route_control(const Path& path, const Request& request,
                                        Exchange& exchange);
  [[nodiscard]] bool has_key(const Request& request) const;

  WorkerPool decoders_, controller_;
};

}  // namespace jitney::protocol
