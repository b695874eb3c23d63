// One client's connection. All of this belongs to the I/O thread, except Hub::post_reply.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <mutex>
#include <unordered_set>

#include "jitney/service.h"

namespace jitney::http {

using Clock = std::chrono::steady_clock;

class Connection {
 public:
  virtual ~Connection() = default;

  virtual void on_reply(Response response) = 0;
  // Called a few times a second: one timer for all is much cheaper than one for each operation.
  virtual void on_tick(Clock::time_point now) = 0;
  // Closes it, once any request that was accepted has its reply.
  virtual void wind_down() = 0;
};

// What connections share.
class Hub {
 public:
  explicit Hub(const Service& served) : service(served), options(served.options()) {}

  // Starts a connection, which then keeps itself alive.
  void open(boost::asio::ip::tcp::socket socket);
  // From any thread. Replies that come together wake the I/O thread once.
  void post_reply(Connection* connection, Response response);
  // Has the workers woken once the requests that are ready now have all been read.
  void flush_soon();

  const Service& service;
  const ServerOptions& options;
  std::unordered_set<Connection*> connections;
  size_t arriving_bytes = 0;  // Of the large bodies that are being read.
  bool stopping = false;
  bool loopback = false;  // Whether the port is open on a loopback address only.

 private:
  std::mutex mutex_;
  std::vector<std::pair<Connection*, Response>> replies_;
  bool flush_posted_ = false;

 public:
  boost::asio::io_context io{1};  // Last, since the connections that it holds use the rest.
};

}  // namespace jitney::http
