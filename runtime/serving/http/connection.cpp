#include "runtime/serving/http/connection.h"

#include <poll.h>

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "runtime/serving/protocol/responses.h"

namespace jitney::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;
using protocol::error_response;
using namespace std::chrono_literals;

constexpr uint32_t kMaxHeaderBytes = 16 * 1024;
constexpr size_t kReadBytes = 16 * 1024, kLargeReadBytes = 256 * 1024;
// How long a client has to finish reading or sending, once its connection is due to close.
constexpr auto kClosingTime = 5s;
// After a 503, the connection is not read for this long. Refusing clients that retry at once would
// take time from the accepted requests.
constexpr auto kBackOff = 500ms;

void append_head(const Response& response, bool keep_alive, std::string& out) {
  const auto reason = beast::http::obsolete_reason(beast::http::int_to_status(response.status));
  out.append("HTTP/1.1 ").append(std::to_string(response.status)).append(" ");
  out.append(reason.data(), reason.size());
  out.append("\r\nContent-Length: ").append(std::to_string(response.body.size()));
  response.for_each_header([&](std::string_view name, std::string_view value) {
    out.append("\r\n").append(name).append(": ").append(value);
  });
  out.append(keep_alive ? "\r\nConnection: keep-alive\r\n\r\n" : "\r\nConnection: close\r\n\r\n");
}

// Reads a request, waits for its reply, writes it, and begins again. Whichever of these is
// pending keeps the connection alive.
class Client : public Connection, public std::enable_shared_from_this<Client> {
 public:
  Client(ServerContext& context, tcp::socket socket)
      : context_(context), socket_(std::move(socket)) {
    context_.connections.insert(this);
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);  // NOLINT(bugprone-unused-return-value)
    socket_.non_blocking(true, ignored);               // NOLINT(bugprone-unused-return-value)
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() override {
    context_.connections.erase(this);
    context_.arriving_bytes -= counted_bytes_;
  }

  void start() {
    if (context_.connections.size() <= context_.options.max_connections) return begin();
    parser_.emplace();
    refuse(429, "the server has too many connections; reuse one, or raise --max-connections");
  }

  void on_reply(Response response) override {
    const auto self = std::move(keep_self_alive_);
    write(std::move(response), parser_->keep_alive());
  }

  void on_tick(Clock::time_point now) override {
    if (now < deadline_) return;
    const auto self = shared_from_this();
    if (phase_ == Phase::backing_off) {
      keep_self_alive_.reset();
      return begin();
    }
    if (phase_ != Phase::reading || (!parser_->got_some() && buffer_.size() == 0)) return close();
    error_code ignored;
    socket_.cancel(ignored);  // NOLINT(bugprone-unused-return-value)
    refuse(408, "the request took too long to arrive; send it faster, or raise --io-timeout");
  }

  void close_when_idle() override {
    const auto self = shared_from_this();
    if (phase_ == Phase::reading || phase_ == Phase::backing_off) {
      keep_self_alive_.reset();
      close();
    } else if (phase_ == Phase::writing) {
      deadline_ = std::min(deadline_, Clock::now() + kClosingTime);
    }
  }

 private:
  enum class Phase : uint8_t { reading, waiting, writing, backing_off };

  void close() {
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

  void begin() {
    phase_ = Phase::reading;
    deadline_ = Clock::now() + context_.options.io_timeout;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(context_.options.max_body_bytes);
    parser_->eager(true);
    sent_continue_ = false;
    if (buffer_.size() > 0) return parse();
    if (buffer_.capacity() > kReadBytes) buffer_.shrink_to_fit();
    read();
  }

  void read() {
    const size_t room = counted_bytes_ > 0 ? kLargeReadBytes : kReadBytes;
    socket_.async_read_some(
        buffer_.prepare(room), [self = shared_from_this()](const error_code& error, size_t bytes) {
          if (error || self->phase_ != Phase::reading || self->context_.stopping) return;
          self->buffer_.commit(bytes);
          self->parse();
        });
  }

  void parse() {
    using Fault = beast::http::error;
    error_code error;
    while (buffer_.size() > 0 && !error && !parser_->is_done()) {
      buffer_.consume(parser_->put(buffer_.data(), error));
    }
    if (error == Fault::body_limit) {
      return refuse(413, "the body is over the limit of " +
                             std::to_string(context_.options.max_body_bytes) +
                             " bytes; send less, or raise --max-body-mb");
    }
    if (error == Fault::header_limit)
      return refuse(431, "the headers are over the limit of 16 KiB");
    // A chunk's own header has no limit in Beast.
    if ((error && error != Fault::need_more) || (error && buffer_.size() > kMaxHeaderBytes)) {
      return refuse(400, "the request is not valid HTTP: " + error.message());
    }
    if (parser_->is_done()) return handle();
    if (!parser_->is_header_done()) return read();
    if (!count_arriving(parser_->get().body().size()))
      return refuse(503, "too many large requests are arriving; try again shortly");
    // curl waits for this before it sends a large body.
    if (!std::exchange(sent_continue_, true) &&
        beast::iequals(parser_->get()[beast::http::field::expect], "100-continue")) {
      socket_.write_some(asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")), error);
    }
    read();
  }

  // Counts a partly read body against max_queue_bytes. Returns false if it exceeds that limit.
  bool count_arriving(size_t bytes) {
    if (bytes <= kReadBytes) bytes = 0;
    context_.arriving_bytes += bytes - std::exchange(counted_bytes_, bytes);
    return context_.arriving_bytes == counted_bytes_ || bytes == 0 ||
           context_.arriving_bytes <= context_.options.max_queue_bytes;
  }

  void handle() {
    count_arriving(0);
    phase_ = Phase::waiting;
    deadline_ = Clock::time_point::max();
    auto& message = parser_->get();
    Request request{.method = std::string(message.method_string()),
                    .target = std::string(message.target()),
                    .body = std::move(message.body()),
                    .header = [&message](std::string_view name) -> std::optional<std::string_view> {
                      // A request has few headers, and find() would first search Beast's table of
                      // standard names.
                      for (const auto& field : message) {
                        if (!beast::iequals(field.name_string(), {name.data(), name.size()}))
                          continue;
                        return std::string_view(field.value().data(), field.value().size());
                      }
                      return std::nullopt;
                    },
                    // The socket stays open until the reply has come.
                    .abandoned =
                        [socket = socket_.native_handle()] {
                          pollfd watched{socket, POLLRDHUP, 0};
                          return poll(&watched, 1, 0) > 0;
                        },
                    .defer_flush = true,
                    .loopback = context_.loopback};
    // The reply is given a plain pointer, so that a worker never destroys a connection.
    keep_self_alive_ = shared_from_this();
    context_.service.handle(std::move(request), [this](Response response) {
      context_.post_reply(this, std::move(response));
    });
    context_.flush_soon();
  }

  void refuse(int status, const std::string& message) {
    count_arriving(0);
    write(error_response(status, message), false);
  }

  void write(Response response, bool keep_alive) {
    keep_alive = keep_alive && !context_.stopping;
    phase_ = Phase::writing;
    head_.clear();
    append_head(response, keep_alive, head_);
    if (parser_->get().method() != beast::http::verb::head) body_ = std::move(response.body);
    if (body_.size() <= kReadBytes) head_ += std::exchange(body_, {});
    // Most replies fit the socket's buffer at once.
    error_code error;
    head_.erase(0, socket_.write_some(asio::buffer(head_), error));
    const bool backs_off = response.status == 503;
    if (head_.empty() && body_.empty()) return written(keep_alive, backs_off);
    deadline_ = Clock::now() + (context_.stopping ? kClosingTime : context_.options.io_timeout);
    const std::array parts{asio::buffer(head_), asio::buffer(body_)};
    asio::async_write(
        socket_, parts,
        [self = shared_from_this(), keep_alive, backs_off](const error_code& failed, size_t) {
          std::string().swap(self->body_);
          if (!failed) self->written(keep_alive, backs_off);
        });
  }

  void written(bool keep_alive, bool backs_off) {
    if (keep_alive && !context_.stopping) {
      if (!backs_off) return begin();
      phase_ = Phase::backing_off;
      deadline_ = Clock::now() + kBackOff;
      keep_self_alive_ = shared_from_this();
      return;
    }
    // Closing on unread data resets the connection, and the client would lose the reply.
    error_code ignored;
    if (parser_->is_done() && socket_.available(ignored) == 0) return close();
    socket_.shutdown(tcp::socket::shutdown_send, ignored);  // NOLINT(bugprone-unused-return-value)
    deadline_ = Clock::now() + kClosingTime;
    parser_.reset();
    discard();
  }

  void discard() {
    buffer_.clear();
    socket_.async_read_some(buffer_.prepare(kReadBytes),
                            [self = shared_from_this()](const error_code& error, size_t) {
                              if (!error) self->discard();
                            });
  }

  ServerContext& context_;
  tcp::socket socket_;
  beast::flat_buffer buffer_;
  std::optional<beast::http::request_parser<beast::http::string_body>> parser_;
  std::string head_, body_;
  // Set while no socket operation is pending to own the connection.
  std::shared_ptr<Client> keep_self_alive_;
  Clock::time_point deadline_;
  size_t counted_bytes_ = 0;
  Phase phase_ = Phase::reading;
  bool sent_continue_ = false;
};

}  // namespace

void ServerContext::open(tcp::socket socket) {
  std::make_shared<Client>(*this, std::move(socket))->start();
}

void ServerContext::post_reply(Connection* connection, Response response) {
  const std::scoped_lock lock(mutex_);  // Also keeps the context from ending under the post.
  replies_.emplace_back(connection, std::move(response));
  if (replies_.size() > 1) return;
  asio::post(io, [this] {
    std::unique_lock taking(mutex_);
    auto ready = std::exchange(replies_, {});
    taking.unlock();
    for (auto& [client, reply] : ready) client->on_reply(std::move(reply));
  });
}

void ServerContext::flush_soon() {
  if (std::exchange(flush_posted_, true)) return;
  asio::post(io, [this] {
    flush_posted_ = false;
    service.flush();
  });
}

}  // namespace jitney::http
