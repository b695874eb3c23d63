#include "runtime/serving/grpc/server.h"

#include "runtime/common/text.h"
#include "runtime/serving/grpc/connection.h"
#include "runtime/serving/grpc/nghttp2.h"
#include "runtime/serving/http/listener.h"

namespace jitney::grpc {

struct Server::Parts {
  Parts(std::shared_ptr<Service> served, Handlers handlers)
      : service(std::move(served)), shared(std::move(handlers), service->options()) {}

  std::shared_ptr<Service> service;
  Shared shared;
  std::optional<http::Listener> listener;
};

Server::Server(std::shared_ptr<Service> service, int port, Handlers handlers)
    : parts_(std::make_unique<Parts>(std::move(service), std::move(handlers))) {
  h2::nghttp2();
  try {
    parts_->listener.emplace(*parts_->service, port, [this](auto& context, auto socket) {
      return open_connection(context, parts_->shared, std::move(socket));
    });
  } catch (const std::runtime_error& error) {
    fail<Error>("cannot listen for gRPC on ", parts_->service->options().host, " port ", port, ": ",
                error.what(), "; choose another --grpc-port");
  }
}

Server::~Server() = default;

int Server::port() const { return parts_->listener->port(); }

void Server::close() { parts_->listener->close(); }

void Server::wait() { parts_->listener->wait(); }

}  // namespace jitney::grpc
