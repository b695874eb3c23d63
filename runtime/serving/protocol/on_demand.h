// Holds the requests for models that load on demand, until those are loaded. Thread-safe.
#pragma once

#include <map>

#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/scheduling/memory_budget.h"
#include "runtime/serving/scheduling/worker_pool.h"

namespace jitney::protocol {

// A request's own function for its headers is valid only while Service::handle() runs.
decltype(Request::header) copy_of_headers(const Request& request);

class OnDemand {
 public:
  // Routes a request again, and answers it sooner or later. Must not throw.
  using Resume = std::function<void(Request request, Exchange exchange)>;

  OnDemand(const ServerOptions& options, std::shared_ptr<serving::MemoryBudget> budget,
           Resume resume);

  // Takes the request and its exchange, and returns true, unless the model is loaded and no earlier
  // request is still held for it. Throws Overloaded and HttpError.
  bool hold(const std::string& model, bool is_loaded, Request& request, Exchange& exchange);
  // For a call from another model. Loads the model, and then calls `next` with any error, on the
  // loader's thread. Throws Overloaded.
  void load_then(const std::string& model, std::function<void(std::exception_ptr)> next);
  // Refuses new requests, and returns when none is held.
  void drain() { loader_.drain(); }

 private:
  struct Held {
    Request request;
    Exchange exchange;
    std::unique_ptr<serving::Reservation> memory;
  };

  [[nodiscard]] std::exception_ptr load(const std::string& model) const;
  void load_and_resume(const std::string& model);
  // Returns nothing, and ends the model's wait, if no request is held for it.
  std::vector<Held> take(const std::string& model);

  const ServerOptions& options_;
  std::shared_ptr<serving::MemoryBudget> budget_;
  Resume resume_;
  std::mutex mutex_;
  std::map<std::string, std::vector<Held>> held_;
  // With one thread, a model's requests are queued before the next load can unload it for room.
  WorkerPool loader_;
};

}  // namespace jitney::protocol
