// TorchServe's routes, for the models that come from its archives.
#pragma once

#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/protocol/path.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::protocol {

struct TorchServeRoutes {
  // Runs `make` away from the I/O thread, and answers with its response.
  using Later = std::function<void(Exchange exchange, std::function<Response()> make)>;

  [[nodiscard]] static bool has(const Path& path);
  // Returns std::nullopt if it has moved the exchange to code that will answer it later.
  std::optional<Response> route(const Path& path, Request& request, Exchange& exchange) const;

  const ServerOptions& options;
  const serving::Catalog& catalog;
  serving::Dispatcher& dispatcher;
  const std::shared_ptr<serving::MemoryBudget>& budget;
  bool is_ready, has_key;
  Later later;

 private:
  void predict(const Path& path, Request& request, Exchange& exchange) const;
  std::optional<Response> manage(const Path& path, const Request& request,
                                 Exchange& exchange) const;
};

// An error in TorchServe's form, with `code`, `type` and `message`. It also has jitney's `error`.
Response torchserve_error(const std::exception_ptr& error);

// The name under which a version of an archive is served. Throws HttpError if there is none.
std::string archive_named(const serving::Catalog& catalog, const std::string& name,
                          const std::optional<std::string>& version);

}  // namespace jitney::protocol
