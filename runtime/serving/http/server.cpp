#include "jitney/server.h"

#include <mutex>

#include "runtime/common/text.h"
#include "runtime/serving/http/listener.h"

namespace jitney {
namespace {

std::shared_ptr<Service> service_for(const std::map<std::string, Model>& models,
                                     const ServerOptions& options) {
  if (models.empty()) fail<Error>("there is no model to serve; give at least one");
  auto service = std::make_shared<Service>(options);
  Deployment deployment;
  deployment.queue.max_requests = options.max_queue_requests;
  for (const auto& [name, model] : models) service->deploy(name, model, deployment);
  return service;
}

}  // namespace

struct Server::Parts {
  std::shared_ptr<Service> service;
  std::map<Routes, http::Listener> listeners;
  std::mutex stopping;
};

Server::Server(const std::map<std::string, Model>& models, const ServerOptions& options)
    : Server(service_for(models, options)) {}

Server::Server(std::shared_ptr<Service> service) : parts_(std::make_unique<Parts>()) {
  parts_->service = std::move(service);
  const ServerOptions& options = parts_->service->options();
  const auto listen = [&](std::optional<int> port, Routes routes, const char* flag) {
    if (!port) return;
    if (*port < 0 || *port > UINT16_MAX) {
      fail<Error>("the port is ", *port, "; use 1 to 65535, or 0 for any free one");
    }
    try {
      parts_->listeners.try_emplace(routes, *parts_->service, *port, http::open_connection, routes);
    } catch (const std::runtime_error& error) {
      fail<Error>("cannot listen on ", options.host, " port ", *port, ": ", error.what(),
                  "; choose another --host or ", flag);
    }
  };
  listen(options.port, Routes::all, "--port");
  listen(options.inference_port, Routes::inference, "--inference-port");
  listen(options.management_port, Routes::management, "--management-port");
  listen(options.metrics_port, Routes::metrics, "--metrics-port");
}

// NOLINTNEXTLINE(bugprone-exception-escape): Asio throws here only when memory runs out.
Server::~Server() { stop(); }

int Server::port() const { return parts_->listeners.at(Routes::all).port(); }

std::string Server::url() const {
  const std::string& host = service().options().host;
  const bool ipv6 = host.find(':') != std::string::npos;
  return c10::str("http://", ipv6 ? "[" + host + "]" : host, ":", port());
}

Service& Server::service() const { return *parts_->service; }

void Server::stop() {
  const std::scoped_lock lock(parts_->stopping);
  service().begin_shutdown();
  for (auto& [routes, listener] : parts_->listeners) listener.close();
  for (auto& [routes, listener] : parts_->listeners) listener.wait();
  service().stop();
}

}  // namespace jitney
