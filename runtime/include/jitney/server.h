#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "jitney/model.h"

namespace jitney {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 asks the system for a free one.
  // Requests that run at once; they share the thread budget equally. By default one per model,
  // within that budget.
  std::optional<int> workers;
  // Waiting requests past either of these get 503.
  size_t max_queue_requests = 1024;
  size_t max_queue_bytes = size_t{1} << 30;
  size_t max_body_bytes = size_t{64} << 20;
  // For a request to arrive or a reply to leave; it also ends idle connections.
  std::chrono::milliseconds io_timeout{60'000};
};

// Serves models over HTTP with the Open Inference Protocol, on threads of its own.
class JITNEY_API Server {
 public:
  // Warms the models up, and returns once it is listening. Throws Error.
  explicit Server(const std::map<std::string, Model>& models, const ServerOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;

  // Stops listening, answers the requests that were accepted, and closes every connection.
  // May be called again, and from any thread.
  void stop();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
