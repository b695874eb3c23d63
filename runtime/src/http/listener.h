// HTTP/1.1 on one thread, in front of any handler.
#pragma once

#include <chrono>
#include <memory>

#include "protocol/messages.h"

namespace jitney::http {

class Listener {
 public:
  using Handle = std::function<void(const protocol::Request&, const protocol::Reply&)>;

  struct Options {
    std::string host;
    uint16_t port;
    size_t max_body_bytes;
    std::chrono::milliseconds timeout;
  };

  // Listens from here on. Throws std::runtime_error with the system's reason.
  Listener(const Options& options, Handle handle);
  ~Listener();

  [[nodiscard]] int port() const;

  // Closes the port and the idle connections. Returns once the others have had their reply, or
  // have left it unread for too long.
  void stop();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace jitney::http
