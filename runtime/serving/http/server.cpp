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
  std::unique_ptr<http::Listener> listener;
  std::mutex stopping;
};

Server::Server(const std::map<std::string, Model>& models, const ServerOptions& options)
    : Server(service_for(models, options)) {}

Server::Server(std::shared_ptr<Service> service) : parts_(std::make_unique<Parts>()) {
  parts_->service = std::move(service);
  const ServerOptions& options = parts_->service->options();
  if (options.port < 0 || options.port > UINT16_MAX) {
    fail<Error>("the port is ", options.port, "; use 1 to 65535, or 0 for any free one");
  }
  try {
    parts_->listener =
        std::make_unique<http::Listener>(*parts_->service, options.port, http::open_connection);
  } catch (const std::runtime_error& error) {
    fail<Error>("cannot listen on ", options.host, " port ", options.port, ": ", error.what(),
                "; choose another --host or --port");
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): Asio throws here only when memory runs out.
Server::~Server() { stop(); }

int Server::port() const { return parts_->listener->port(); }

std::string Server::url() const {
  const std::string& host = service().options().host;
  const bool ipv6 = host.find(':') != std::string::npos;
  return c10::str("http://", ipv6 ? "[" + host + "]" : host, ":", port());
}

Service& Server::service() const { return *parts_->service; }

void Server::stop() {
  const std::scoped_lock lock(parts_->stopping);
  service().begin_shutdown();
  parts_->listener->close();
  parts_->listener->wait();
  service().stop();
}

}  // namespace jitney
