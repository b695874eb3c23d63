#pragma once

#include <map>
#include <memory>
#include <string>

#include "jitney/service.h"

namespace jitney {

// Serves over HTTP, on threads of its own.
class JITNEY_API Server {
 public:
  // Warms the models up, and returns once it is listening. Both throw Error.
  explicit Server(const std::map<std::string, Model>& models, const ServerOptions& options = {});
  // For models with settings of their own, or that come and go.
  explicit Server(std::shared_ptr<Service> service);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;
  [[nodiscard]] Service& service() const;

  // Stops listening, answers the requests that were accepted, and closes every connection.
  // May be called again, and from any thread.
  void stop();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
