#include "http/listener.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <thread>
#include <unordered_set>

namespace jitney::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr uint32_t kMaxHeaderBytes = 16 * 1024;
// How long a client may take over what is left, once its connection is to close.
constexpr auto kClosingTime = 5s;
constexpr auto kSweepInterval = 250ms;

class Connection;

// What connections share. All of it belongs to the I/O thread.
struct Shared {
  Listener::Options options;
  Listener::Handle handle;
  std::unordered_set<Connection*> connections;
  bool stopping = false;
  asio::io_context io{1};  // Last, since the connections that it holds use the rest.
};

std::string head_of(const protocol::Response& response, bool keep_alive) {
  const auto reason = beast::http::obsolete_reason(beast::http::int_to_status(response.status));
  std::string head = "HTTP/1.1 " + std::to_string(response.status) + " ";
  head.append(reason.data(), reason.size());
  head.append("\r\nContent-Length: ").append(std::to_string(response.body.size()));
  if (response.json_length) {
    head.append("\r\nContent-Type: application/octet-stream\r\n");
    head.append(protocol::kJsonLengthHeader).append(": " + std::to_string(*response.json_length));
  } else {
    head.append("\r\nContent-Type: application/json");
  }
  if (response.status == 503) head.append("\r\nRetry-After: 1");
  return head.append(keep_alive ? "\r\nConnection: keep-alive\r\n\r\n"
                                : "\r\nConnection: close\r\n\r\n");
}

// Reads a request, waits for its reply, writes it, and begins again. Whichever of these is
// pending keeps the connection alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, tcp::socket socket) : shared_(shared), socket_(std::move(socket)) {
    shared_.connections.insert(this);
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);  // NOLINT(bugprone-unused-return-value)
    buffer_.reserve(8192);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { shared_.connections.erase(this); }

  void read_header() {
    answering_ = false;
    deadline_ = Clock::now() + shared_.options.timeout;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(shared_.options.max_body_bytes);
    beast::http::async_read_header(socket_, buffer_, *parser_, then(&Connection::invite_body));
  }

  void close_if_overdue(Clock::time_point now) {
    if (now >= deadline_) close();
  }

  void wind_down() {
    if (!answering_) return close();
    if (deadline_ != Clock::time_point::max()) deadline_ = Clock::now() + kClosingTime;
  }

 private:
  // A completion handler that goes on with `next` unless the operation failed.
  struct Continuation {
    std::shared_ptr<Connection> self;
    void (Connection::*next)();
    void operator()(const error_code& error, size_t /*bytes*/) const {
      if (error) return self->refuse(error);
      (self.get()->*next)();
    }
  };
  Continuation then(void (Connection::*next)()) { return {shared_from_this(), next}; }

  void close() {
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

  // curl waits for this before it sends a large body.
  void invite_body() {
    if (!beast::iequals(parser_->get()[beast::http::field::expect], "100-continue")) {
      return read_body();
    }
    static constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(socket_, asio::buffer(kContinue), then(&Connection::read_body));
  }

  void read_body() {
    if (parser_->is_done()) return handle();
    // Beast reads no more at a time than the buffer has room for.
    buffer_.reserve(std::min<size_t>(parser_->content_length().value_or(65536), 65536));
    beast::http::async_read(socket_, buffer_, *parser_, then(&Connection::handle));
  }

  void handle() {
    answering_ = true;
    deadline_ = Clock::time_point::max();
    auto& message = parser_->get();
    const auto header = [&](const char* name) -> std::optional<std::string> {
      const auto found = message.find(name);
      if (found == message.end()) return std::nullopt;
      return std::string(found->value());
    };
    const protocol::Request request{
        std::string(message.method_string()), std::string(message.target()),
        header(protocol::kJsonLengthHeader), header("Content-Encoding"), std::move(message.body())};
    // The reply is given a plain pointer, so that a worker never destroys a connection.
    awaiting_reply_ = shared_from_this();
    shared_.handle(request, [this, work = asio::make_work_guard(shared_.io)](auto response) {
      asio::post(work.get_executor(), [this, response = std::move(response)]() mutable {
        const auto self = std::move(awaiting_reply_);
        write(std::move(response), parser_->keep_alive());
      });
    });
  }

  void refuse(const error_code& error) {
    using Fault = beast::http::error;
    const bool bad_http = error.category() == make_error_code(Fault::bad_method).category();
    if (answering_ || !bad_http || error == Fault::end_of_stream) return;
    answering_ = true;
    if (error == Fault::body_limit) {
      const std::string limit = std::to_string(shared_.options.max_body_bytes);
      write(protocol::error_response(413, "the body is over the limit of " + limit +
                                              " bytes; send less, or raise --max-body-mb"),
            false);
    } else if (error == Fault::header_limit) {
      write(protocol::error_response(431, "the headers are over the limit of 16 KiB"), false);
    } else {
      write(protocol::error_response(400, "the request is not valid HTTP: " + error.message()),
            false);
    }
  }

  void write(protocol::Response response, bool keep_alive) {
    keep_alive = keep_alive && !shared_.stopping;
    deadline_ = Clock::now() + (shared_.stopping ? kClosingTime : shared_.options.timeout);
    head_ = head_of(response, keep_alive);
    body_ = parser_->get().method() == beast::http::verb::head ? "" : std::move(response.body);
    const std::array parts{asio::buffer(head_), asio::buffer(body_)};
    asio::async_write(socket_, parts,
                      then(keep_alive ? &Connection::carry_on : &Connection::finish));
  }

  void carry_on() {
    std::string().swap(body_);
    if (!shared_.stopping) read_header();
  }

  // Closing on unread data resets the connection, and the client would lose the reply.
  void finish() {
    if (parser_->is_done() || shared_.stopping) return;
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);  // NOLINT(bugprone-unused-return-value)
    deadline_ = Clock::now() + kClosingTime;
    body_.resize(65536);
    discard();
  }
  void discard() { socket_.async_read_some(asio::buffer(body_), then(&Connection::discard)); }

  Shared& shared_;
  tcp::socket socket_;
  beast::flat_buffer buffer_;
  std::optional<beast::http::request_parser<beast::http::string_body>> parser_;
  std::string head_, body_;
  std::shared_ptr<Connection> awaiting_reply_;
  Clock::time_point deadline_;
  bool answering_ = false;
};

}  // namespace

class Listener::Loop {
 public:
  Loop(const Options& options, Handle handle)
      : shared_{options, std::move(handle), {}},
        acceptor_(shared_.io, resolve(options)),
        port_(acceptor_.local_endpoint().port()) {
    accept();
    sweep();
    thread_ = std::jthread([this] { run(); });
  }

  [[nodiscard]] int port() const { return port_; }

  void stop() {
    if (!thread_.joinable()) return;
    asio::post(shared_.io, [this] {
      shared_.stopping = true;
      acceptor_.close();
      for (Connection* connection : shared_.connections) connection->wind_down();
      timer_.expires_after(1ms);
    });
    thread_.join();
  }

 private:
  tcp::endpoint resolve(const Options& options) {
    const auto found =
        tcp::resolver(shared_.io).resolve(options.host, std::to_string(options.port));
    for (const auto& entry : found) {  // Clients that mean "localhost" mostly try IPv4.
      if (entry.endpoint().address().is_v4()) return entry.endpoint();
    }
    return found.begin()->endpoint();
  }

  void run() {
    while (true) {
      try {
        shared_.io.run();
        return;
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): costs one connection.
      }
    }
  }

  void accept() {
    accepting_ = true;
    acceptor_.async_accept([this](const error_code& error, tcp::socket socket) {
      accepting_ = false;
      // Out of descriptors, an immediate retry would spin. The next sweep takes it up.
      if (error || shared_.stopping) return;
      accept();
      std::make_shared<Connection>(shared_, std::move(socket))->read_header();
    });
  }

  // One timer for all connections is much cheaper than one for each operation.
  void sweep() {
    if (shared_.stopping && shared_.connections.empty()) return;
    if (!shared_.stopping && !accepting_) accept();
    const auto now = Clock::now();
    for (Connection* connection : shared_.connections) connection->close_if_overdue(now);
    timer_.expires_after(shared_.stopping ? 5ms : kSweepInterval);
    timer_.async_wait([this](const error_code&) { sweep(); });
  }

  Shared shared_;
  tcp::acceptor acceptor_;
  int port_;
  asio::steady_timer timer_{shared_.io};
  bool accepting_ = false;
  std::jthread thread_;
};

Listener::Listener(const Options& options, Handle handle) {
  try {
    loop_ = std::make_unique<Loop>(options, std::move(handle));
  } catch (const boost::system::system_error& error) {
    throw std::runtime_error(error.code().message());
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only without memory, and the thread cannot go on.
Listener::~Listener() { stop(); }

int Listener::port() const { return loop_->port(); }

void Listener::stop() { loop_->stop(); }

}  // namespace jitney::http
