#include "runtime/serving/http/listener.h"

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <latch>
#include <thread>

namespace jitney::http {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using namespace std::chrono_literals;

constexpr auto kTick = 100ms;

}  // namespace

class Listener::Loop {
 public:
  Loop(const Service& service, int port, Open open, Routes routes)
      : context_(service),
        open_(std::move(open)),
        acceptor_(context_.io, resolve(port)),
        port_(acceptor_.local_endpoint().port()) {
    context_.routes = routes;
    context_.loopback = acceptor_.local_endpoint().address().is_loopback();
    accept();
    tick();
    thread_ = std::jthread([this] { run(); });
  }

  [[nodiscard]] int port() const { return port_; }

  void close() {
    if (std::exchange(closing_, true)) return;
    asio::post(context_.io, [this] {
      accept_backlog();
      context_.stopping = true;
      context_.stopped_at = Clock::now();
      context_.give_up_at = after(context_.options.shutdown_timeout);
      acceptor_.close();
      for (Connection* connection : connections()) connection->close_when_idle();
      timer_.expires_after(1ms);
      closed_.count_down();
    });
    closed_.wait();
  }

  void wait() { thread_ = {}; }

 private:
  tcp::endpoint resolve(int port) {
    const auto found =
        tcp::resolver(context_.io).resolve(context_.options.host, std::to_string(port));
    for (const auto& entry : found) {  // Clients that mean "localhost" mostly try IPv4.
      if (entry.endpoint().address().is_v4()) return entry.endpoint();
    }
    return found.begin()->endpoint();
  }

  // Returns a copy, since calling a connection may destroy it.
  [[nodiscard]] std::vector<Connection*> connections() const {
    return {context_.connections.begin(), context_.connections.end()};
  }

  void run() {
    while (true) {
      try {
        context_.io.run();
        return;
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): costs one connection.
      }
    }
  }

  bool open(tcp::socket socket) {
    error_code ignored;
    socket.set_option(tcp::no_delay(true), ignored);  // NOLINT(bugprone-unused-return-value)
    socket.non_blocking(true, ignored);               // NOLINT(bugprone-unused-return-value)
    return open_(context_, std::move(socket));
  }

  void accept() {
    accepting_ = true;
    acceptor_.async_accept([this](const error_code& error, tcp::socket socket) {
      accepting_ = false;
      // If the process is out of file descriptors, an immediate retry would spin. The next tick
      // retries.
      if (error || context_.stopping) return;
      if (open(std::move(socket))) accept_backlog();
      accept();
    });
  }

  // Under load, one accept for each turn of the event loop is too slow. Stops at a
  // surplus connection, so that the loop can read it before later ones displace it.
  void accept_backlog() {
    error_code none_left;
    acceptor_.non_blocking(true, none_left);  // NOLINT(bugprone-unused-return-value)
    for (int i = 0; i < 1024; ++i) {
      tcp::socket next = acceptor_.accept(none_left);
      if (none_left || !open(std::move(next))) return;
    }
  }

  void tick() {
    if (context_.stopping && context_.connections.empty()) return;
    timer_.expires_after(context_.stopping ? 5ms : kTick);
    timer_.async_wait([this](const error_code&) { tick(); });
    if (!context_.stopping && !accepting_) accept();
    const auto now = Clock::now();
    for (Connection* connection : connections()) connection->on_tick(now);
  }

  ServerContext context_;
  Open open_;
  tcp::acceptor acceptor_;
  int port_;
  asio::steady_timer timer_{context_.io};
  bool accepting_ = false, closing_ = false;
  std::latch closed_{1};
  std::jthread thread_;
};

Listener::Listener(const Service& service, int port, Open open, Routes routes) {
  try {
    loop_ = std::make_unique<Loop>(service, port, std::move(open), routes);
  } catch (const boost::system::system_error& error) {
    throw std::runtime_error(error.code().message());
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only without memory, and the thread cannot go on.
Listener::~Listener() { close(); }

int Listener::port() const { return loop_->port(); }

void Listener::close() { loop_->close(); }

void Listener::wait() { loop_->wait(); }

}  // namespace jitney::http
