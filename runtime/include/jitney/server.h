#pragma once

#include <map>
#include <memory>
#include <string>

#include "jitney/service.h"

namespace jitney {

// Serves models over HTTP, on its own threads.
class JITNEY_API Server {
 public:
  // Warms the models up, and returns once the port is open. Both constructors throw Error.
  explicit Server(const std::map<std::string, Model>& models, const ServerOptions& options = {});
  // Use this form to give each model its own settings, or to add and remove models while serving.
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
