#include "jitney/server.h"

#include <algorithm>

#include "http/listener.h"
#include "jitney/threads.h"
#include "protocol/handler.h"
#include "text.h"

namespace jitney {
namespace {

// TorchScript profiles a graph's first call and optimises it on the second.
constexpr int kWarmUpCalls = 3;

WorkerPool::Options pool_options(const ServerOptions& options, size_t models) {
  if (models == 0) fail<Error>("there is no model to serve; give at least one");
  if (options.port < 0 || options.port > UINT16_MAX) {
    fail<Error>("the port is ", options.port, "; use 1 to 65535, or 0 for any free one");
  }
  const int budget = thread_budget();
  const int workers = options.workers.value_or(std::min(budget, static_cast<int>(models)));
  if (workers < 1 || workers > budget) {
    fail<Error>("workers is ", workers, " and the thread budget is ", budget, "; use 1 to ", budget,
                " workers, or raise the budget with --threads");
  }
  return {workers, budget / workers, options.max_queue_requests, options.max_queue_bytes};
}

void warm_up(const std::string& name, const Model& model) {
  const NamedValues example = model.example();
  try {
    for (int i = 0; i < kWarmUpCalls && !example.empty(); ++i) model.stream().infer(example);
  } catch (const Error& error) {
    fail<Error>("cannot serve '", name, "', which fails on its example: ", error.what());
  }
}

}  // namespace

struct Server::Parts {
  Parts(const std::map<std::string, Model>& models, const ServerOptions& options)
      : host(options.host),
        workers(pool_options(options, models.size())),
        handler(models, workers) {
    for (const auto& [name, model] : models) warm_up(name, model);
    try {
      listener = std::make_unique<http::Listener>(
          http::Listener::Options{options.host, static_cast<uint16_t>(options.port),
                                  options.max_body_bytes, options.io_timeout},
          [this](const auto& request, const auto& reply) { handler.handle(request, reply); });
    } catch (const std::runtime_error& error) {
      fail<Error>("cannot listen on ", options.host, " port ", options.port, ": ", error.what(),
                  "; choose another --host or --port");
    }
  }

  std::string host;
  std::mutex stopping;
  WorkerPool workers;
  protocol::Handler handler;
  std::unique_ptr<http::Listener> listener;
};

Server::Server(const std::map<std::string, Model>& models, const ServerOptions& options)
    : parts_(std::make_unique<Parts>(models, options)) {}

Server::~Server() { stop(); }

int Server::port() const { return parts_->listener->port(); }

std::string Server::url() const {
  const std::string& host = parts_->host;
  const bool ipv6 = host.find(':') != std::string::npos;
  return c10::str("http://", ipv6 ? "[" + host + "]" : host, ":", port());
}

void Server::stop() {
  const std::scoped_lock lock(parts_->stopping);
  parts_->listener->stop();
  parts_->workers.drain();
}

}  // namespace jitney
