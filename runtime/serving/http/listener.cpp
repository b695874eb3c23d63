#include "runtime/serving/http/listener.h"

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <latch>
#include <thread>

#include "runtime/serving/http/connection.h"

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
  explicit Loop(const Service& service)
      : hub_(service), acceptor_(hub_.io, resolve()), port_(acceptor_.local_endpoint().port()) {
    hub_.loopback = acceptor_.local_endpoint().address().is_loopback();
    accept();
    tick();
    thread_ = std::jthread([this] { run(); });
  }

  [[nodiscard]] int port() const { return port_; }

  void close() {
    if (std::exchange(closing_, true)) return;
    asio::post(hub_.io, [this] {
      hub_.stopping = true;
      acceptor_.close();
      for (Connection* connection : connections()) connection->wind_down();
      timer_.expires_after(1ms);
      closed_.count_down();
    });
    closed_.wait();
  }

  void wait() { thread_ = {}; }

 private:
  tcp::endpoint resolve() {
    const auto found =
        tcp::resolver(hub_.io).resolve(hub_.options.host, std::to_string(hub_.options.port));
    for (const auto& entry : found) {  // Clients that mean "localhost" mostly try IPv4.
      if (entry.endpoint().address().is_v4()) return entry.endpoint();
    }
    return found.begin()->endpoint();
  }

  // A copy, since a connection may end when it is called.
  [[nodiscard]] std::vector<Connection*> connections() const {
    return {hub_.connections.begin(), hub_.connections.end()};
  }

  void run() {
    while (true) {
      try {
        hub_.io.run();
        return;
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): costs one connection.
      }
    }
  }

  void accept() {
    accepting_ = true;
    acceptor_.async_accept([this](const error_code& error, tcp::socket socket) {
      accepting_ = false;
      // Out of descriptors, an immediate retry would spin. The next tick takes it up.
      if (error || hub_.stopping) return;
      hub_.open(std::move(socket));
      // All that wait are taken now. One for each turn of a busy loop would leave them waiting.
      error_code none_left;
      acceptor_.non_blocking(true, none_left);  // NOLINT(bugprone-unused-return-value)
      for (int i = 0; i < 1024 && !none_left; ++i) {
        tcp::socket next = acceptor_.accept(none_left);
        if (!none_left) hub_.open(std::move(next));
      }
      accept();
    });
  }

  void tick() {
    if (hub_.stopping && hub_.connections.empty()) return;
    timer_.expires_after(hub_.stopping ? 5ms : kTick);
    timer_.async_wait([this](const error_code&) { tick(); });
    if (!hub_.stopping && !accepting_) accept();
    const auto now = Clock::now();
    for (Connection* connection : connections()) connection->on_tick(now);
  }

  Hub hub_;
  tcp::acceptor acceptor_;
  int port_;
  asio::steady_timer timer_{hub_.io};
  bool accepting_ = false, closing_ = false;
  std::latch closed_{1};
  std::jthread thread_;
};

Listener::Listener(const Service& service) {
  try {
    loop_ = std::make_unique<Loop>(service);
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
