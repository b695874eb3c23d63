// A port and its connections on one thread, in front of a service.
#pragma once

#include "runtime/serving/http/connection.h"

namespace jitney::http {

class Listener {
 public:
  // Starts some protocol on a non-blocking socket. Returns false if it is over the limit.
  using Open = std::function<bool(ServerContext&, boost::asio::ip::tcp::socket)>;

  // Starts listening. Throws std::runtime_error with the system's reason.
  Listener(const Service& service, int port, Open open, Routes routes = Routes::all);
  ~Listener();

  [[nodiscard]] int port() const;

  // Closes the port. The connections have the shutdown timeout to finish the requests that they
  // have begun to send.
  void close();
  // Call this after close(). Returns once every connection has sent its reply or timed out.
  void wait();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace jitney::http
