// The Open Inference Protocol's routes.
#pragma once

#include "runtime/serving/protocol/access.h"
#include "runtime/serving/protocol/inference.h"
#include "runtime/serving/protocol/on_demand.h"
#include "runtime/serving/protocol/path.h"
#include "runtime/serving/protocol/text_routes.h"
#include "runtime/serving/servables/reclaimer.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::protocol {

class Handler {
 public:
  explicit Handler(const ServerOptions& given);

  void handle(Request request, Reply reply);
  [[nodiscard]] std::optional<Response> check_access(const Request& request) const;
  void begin_shutdown();
  void stop();

  const ServerOptions options;
  const Log log;
  const std::shared_ptr<serving::MemoryBudget> budget;
  serving::Snapshot<serving::Catalog> catalog;
  serving::Reclaimer reclaimer{catalog, *budget};
  serving::Scheduler scheduler;
  serving::Dispatcher dispatcher;
  std::atomic<bool> ready = true, draining = false;

 private:
  [[nodiscard]] bool is_ready() const;
  // Throws HttpError if the client may not use the route. Returns the response to a CORS preflight.
  std::optional<Response> admit(const Path& path, const Request& request, Exchange& exchange) const;

  // These return std::nullopt if they have moved the exchange to code that will answer it later.
  std::optional<Response> route(Request& request, Exchange& exchange);
  std::optional<Response> route_model(Path path, Request& request, Exchange& exchange,
                                      bool has_waited = false);
  std::optional<Response> route_control(const Path& path, const Request& request,
                                        Exchange& exchange);
  // For a reply that takes too long to make on an I/O thread.
  void answer_later(Exchange exchange, std::function<Response()> make);

  const Access access_;
  WorkerPool decoders_, controller_;
  OnDemand on_demand_;
  const InferenceRoute inference_{options, scheduler, decoders_, budget, dispatcher};
  const TextRoutes text_routes_{inference_, catalog, on_demand_};
};

}  // namespace jitney::protocol
