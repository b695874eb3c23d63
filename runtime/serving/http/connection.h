// One client's connection. All of this belongs to the I/O thread, except ServerContext::post_reply.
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
  // Closes the connection, after answering any request that it has accepted.
  virtual void close_when_idle() = 0;
};

// The state that all connections of a server share.
class ServerContext {
 public:
  explicit ServerContext(const Service& served) : service(served), options(served.options()) {}

  // Starts a connection, which then keeps itself alive.
  void open(boost::asio::ip::tcp::socket socket);
  // Callable from any thread. Replies that arrive together wake the I/O thread only once.
  void post_reply(Connection* connection, Response response);
  // Wakes the workers after all the requests that are readable now have been read.
  void flush_soon();

  const Service& service;
  const ServerOptions& options;
  std::unordered_set<Connection*> connections;
  size_t arriving_bytes = 0;  // The total size of the large bodies that are being read.
  bool stopping = false;
  bool loopback = false;  // Whether the port is open on a loopback address only.

 private:
  std::mutex mutex_;
  std::vector<std::pair<Connection*, Response>> replies_;
  bool flush_posted_ = false;

 public:
  // Declared last, since the connections that it owns use the other members.
  boost::asio::io_context io{1};
};

}  // namespace jitney::http
