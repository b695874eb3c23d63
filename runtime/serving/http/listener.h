// HTTP/1.1 on one thread, in front of a service.
#pragma once

#include "jitney/service.h"

namespace jitney::http {

class Listener {
 public:
  // Listens from here on. Throws std::runtime_error with the system's reason.
  explicit Listener(const Service& service);
  ~Listener();

  [[nodiscard]] int port() const;

  // Closes the port and the idle connections. Once it returns, no new request is handed on.
  void close();
  // After close(): returns once the other connections have had their reply, or have left it unread
  // for too long.
  void wait();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace jitney::http
