// One client's connection. All of this belongs to the I/O thread, except ServerContext::post_reply.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <mutex>
#include <unordered_set>

#include "jitney/service.h"

namespace jitney::http {

using Clock = std::chrono::steady_clock;

inline Clock::time_point after(std::chrono::milliseconds wait) {
  return Clock::now() + std::min<std::chrono::milliseconds>(wait, std::chrono::years(1));
}

// Waits for a reply, which another thread stores in it before calling ServerContext::post_reply.
class Receiver {
 public:
  virtual ~Receiver() = default;
  virtual void on_reply() = 0;
};

class Connection {
 public:
  virtual ~Connection() = default;

  // Called a few times a second: one timer for all is much cheaper than one for each operation.
  virtual void on_tick(Clock::time_point now) = 0;
  // Closes the connection, after answering any request that has begun to arrive.
  virtual void close_when_idle() = 0;
  // Closes a surplus connection now, to free its descriptor.
  virtual void evict() {}
};

// The state that all connections of a server share.
class ServerContext {
 public:
  explicit ServerContext(const Service& served) : service(served), options(served.options()) {}

  // Whether this new connection is over the limit.
  [[nodiscard]] bool is_full(boost::asio::ip::tcp::socket& socket) const;
  // Callable from any thread. Replies that arrive together wake the I/O thread only once.
  void post_reply(Receiver* receiver);
  // Wakes the workers after all the requests that are readable now have been read.
  void flush_soon();

  const Service& service;
  const ServerOptions& options;
  std::unordered_set<Connection*> connections;
  // The connections over the limit, oldest first. Each may ask for the server's health, once.
  std::vector<Connection*> surplus;
  int replies_due = 0;  // To HTTP/1.1 requests.
  bool stopping = false;
  Clock::time_point stopped_at;
  Clock::time_point give_up_at = Clock::time_point::max();  // The end of the shutdown timeout.
  Routes routes = Routes::all;
  bool loopback = false;  // Whether the port is open on a loopback address only.

 private:
  std::mutex mutex_;
  std::vector<Receiver*> answered_;
  bool flush_posted_ = false;

 public:
  // Declared last, since the connections that it owns use the other members.
  boost::asio::io_context io{1};
};

// Starts an HTTP/1.1 connection, which then keeps itself alive. Returns false if it is surplus.
bool open_connection(ServerContext& context, boost::asio::ip::tcp::socket socket);

}  // namespace jitney::http
