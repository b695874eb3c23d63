#include "runtime/serving/http/connection.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>

#include "runtime/serving/http/messages.h"
#include "runtime/serving/protocol/memory.h"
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
// Once the server stops, a connection that was in use this recently may have a request on its way.
constexpr auto kLastRequestTime = 250ms;
// Descriptors that connections leave for models' files, and for the surplus connections.
constexpr rlim_t kReservedDescriptors = 48;
constexpr size_t kMaxSurplus = 16;
constexpr auto kSurplusTime = 1s;
constexpr const char* kTooManyConnections =
    "the server has too many connections; reuse one, or raise --max-connections and ulimit -n";

// A new descriptor gets the lowest free number, so that number tells how many are open.
bool is_near_descriptor_limit(int descriptor) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         descriptor + std::min(kReservedDescriptors, limit.rlim_cur / 2) >= limit.rlim_cur;
}

struct UnsentReply {
  std::string head, body;  // A small body is part of the head, so that one call sends both.
  std::shared_ptr<const void> memory;
  bool keeps_alive = false, backs_off = false;
};

// Reads a request, waits for its reply, writes it, and begins again. Whichever of these is
// pending keeps the connection alive.
class Client : public Connection, public Receiver, public std::enable_shared_from_this<Client> {
 public:
  Client(ServerContext& context, tcp::socket socket, bool is_surplus)
      : context_(context),
        socket_(std::move(socket)),
        arriving_(context.service.memory_budget()),
        is_surplus_(is_surplus) {
    if (is_surplus) context_.surplus.push_back(this);
    context_.connections.insert(this);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() override {
    context_.connections.erase(this);
    if (is_surplus_) std::erase(context_.surplus, this);
    protocol::release(reply_.body);
    if (parser_) protocol::release(parser_->get().body());
  }

  void start() { begin(); }

  void on_reply() override {
    const auto self = std::move(keep_self_alive_);
    --context_.replies_due;
    write();
  }

  void on_tick(Clock::time_point now) override {
    if (now < deadline_) return;
    const auto self = shared_from_this();
    if (phase_ == Phase::backing_off) {
      keep_self_alive_.reset();
      return begin();
    }
    if (phase_ != Phase::reading || (!is_surplus_ && is_idle())) return close();
    error_code ignored;
    socket_.cancel(ignored);  // NOLINT(bugprone-unused-return-value)
    if (is_surplus_) return refuse(429, kTooManyConnections);
    if (now >= context_.give_up_at) {
      return refuse(503, "the server is shutting down; send the request elsewhere");
    }
    refuse(408, "the request took too long to arrive; send it faster, or raise --io-timeout");
  }

  void close_when_idle() override {
    if (phase_ == Phase::backing_off) {
      deadline_ = Clock::now();
    } else if (phase_ == Phase::reading) {
      error_code ignored;
      const bool has_request = !is_idle() || socket_.available(ignored) > 0;
      deadline_ = std::min(deadline_, has_request ? closing_deadline() : began_ + kLastRequestTime);
    } else if (phase_ == Phase::writing) {
      deadline_ = std::min(deadline_, closing_deadline());
    }
  }

  void evict() override {
    const auto self = shared_from_this();
    std::erase(context_.surplus, this);
    if (phase_ == Phase::waiting) return;  // It closes after its reply, which is on its way.
    if (phase_ == Phase::reading) refuse(429, kTooManyConnections);
    // Closing on unread data would reset the connection.
    error_code ignored;
    buffer_.clear();
    socket_.read_some(buffer_.prepare(kReadBytes), ignored);
    close();
  }

 private:
  enum class Phase : uint8_t { reading, waiting, writing, backing_off };

  void close() {
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

  [[nodiscard]] bool is_idle() const { return !parser_->got_some() && buffer_.size() == 0; }

  [[nodiscard]] Clock::time_point closing_deadline() const {
    return std::max(context_.give_up_at, Clock::now() + kLastRequestTime);
  }

  void begin() {
    phase_ = Phase::reading;
    began_ = Clock::now();
    deadline_ = is_surplus_         ? began_ + kSurplusTime
                : context_.stopping ? began_ + kLastRequestTime
                                    : after(context_.options.io_timeout);
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(context_.options.max_body_bytes);
    parser_->eager(true);
    has_checked_head_ = false;
    if (buffer_.size() > 0) return parse();
    if (buffer_.capacity() > kReadBytes) buffer_.shrink_to_fit();
    read();
  }

  void read() {
    const size_t room = arriving_.bytes() > 0 ? kLargeReadBytes : kReadBytes;
    socket_.async_read_some(buffer_.prepare(room),
                            [self = shared_from_this()](const error_code& error, size_t bytes) {
                              if (error || self->phase_ != Phase::reading) return;
                              self->buffer_.commit(bytes);
                              self->parse();
                            });
  }

  void parse() {
    using Fault = beast::http::error;
    while (!parser_->got_some() && starts_with_line_end()) buffer_.consume(1);  // RFC 9112, 2.2
    if (context_.stopping && !parser_->got_some() && buffer_.size() > 0) {
      deadline_ = closing_deadline();
    }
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
    if (!parser_->is_header_done()) return read();
    try {
      if (!std::exchange(has_checked_head_, true)) check_head();
      if (!parser_->is_done()) count_arriving_body();
    } catch (const Error&) {
      return refuse(error_response(std::current_exception()));
    }
    parser_->is_done() ? handle() : read();
  }

  [[nodiscard]] bool starts_with_line_end() const {
    const auto* first = static_cast<const char*>(buffer_.data().data());
    return buffer_.size() > 0 && (*first == '\r' || *first == '\n');
  }

  void check_head() {
    normalize_head(parser_->get());
    if (is_surplus_ && !parser_->get().target().starts_with("/v2/health/") &&
        parser_->get().target() != "/ping") {
      throw protocol::HttpError(429, kTooManyConnections);
    }
    // curl waits for this before it sends a large body.
    if (!parser_->is_done() &&
        beast::iequals(parser_->get()[beast::http::field::expect], "100-continue")) {
      error_code ignored;
      socket_.write_some(asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")), ignored);
    }
  }

  // Only what has arrived counts, so a client cannot hold the budget by announcing a large body.
  void count_arriving_body() {
    const size_t bytes = parser_->get().body().size();
    if (bytes > kReadBytes) protocol::reserve(arriving_, bytes + kLargeReadBytes);
  }

  void handle() {
    arriving_.set(0);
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
                    .loopback = context_.loopback,
                    .routes = context_.routes,
                    .for_each_header =
                        [&message](const HeaderVisitor& visit) {
                          for (const auto& field : message)
                            visit(field.name_string(), field.value());
                        }};
    // The reply is given a plain pointer, so that a worker never destroys a connection.
    keep_self_alive_ = shared_from_this();
    const bool is_alone = context_.replies_due++ == 0;
    context_.service.handle(std::move(request), [this, is_alone](Response response) {
      compose(std::move(response), parser_->keep_alive());
      // A lone client then need not wait for the I/O thread to wake. Under load, a socket is
      // quicker on the core that has read it.
      if (is_alone) send_head();
      context_.post_reply(this);
    });
    context_.flush_soon();
  }

  void refuse(int status, const std::string& message) { refuse(error_response(status, message)); }

  void refuse(Response response) {
    protocol::release(parser_->get().body());
    arriving_.set(0);
    compose(std::move(response), false);
    write();
  }

  // The thread that made the reply may call this and send_head(): while a reply is due, nothing
  // else uses the socket or `reply_`.
  void compose(Response response, bool keep_alive) {
    reply_.keeps_alive = keep_alive && !is_surplus_ && !context_.service.is_draining();
    reply_.backs_off = response.status == 503;
    std::string& head = reply_.head;
    head.clear();
    append_head(response, reply_.keeps_alive, head);
    if (parser_->get().method() == beast::http::verb::head) response.body.clear();
    if (response.body.size() <= kReadBytes) {
      head += response.body;
    } else {
      reply_.body = std::move(response.body);
    }
    reply_.memory = std::move(response.memory);
  }

  // Most replies fit the socket's buffer at once.
  void send_head() {
    std::string& head = reply_.head;
    if (head.empty()) return;
    const ssize_t sent =
        send(socket_.native_handle(), head.data(), head.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) head.erase(0, sent);
  }

  void write() {
    phase_ = Phase::writing;
    send_head();
    if (reply_.head.empty() && reply_.body.empty()) return written();
    deadline_ = std::min(after(context_.options.io_timeout), closing_deadline());
    const std::array parts{asio::buffer(reply_.head), asio::buffer(reply_.body)};
    asio::async_write(socket_, parts,
                      [self = shared_from_this()](const error_code& failed, size_t) {
                        protocol::release(self->reply_.body);
                        if (!failed) self->written();
                      });
  }

  void written() {
    reply_.memory.reset();
    if (reply_.keeps_alive && !reply_.backs_off) {
      // The batch's other replies go first. A read then often finds the next request, where one now
      // would be a wasted system call.
      return asio::post(context_.io, [self = shared_from_this()] { self->begin(); });
    }
    if (reply_.keeps_alive) {
      phase_ = Phase::backing_off;
      deadline_ = Clock::now() + kBackOff;
      keep_self_alive_ = shared_from_this();
      return;
    }
    // Closing on unread data resets the connection, and the client would lose the reply.
    error_code ignored;
    if (parser_->is_done() && socket_.available(ignored) == 0) return close();
    socket_.shutdown(tcp::socket::shutdown_send, ignored);  // NOLINT(bugprone-unused-return-value)
    deadline_ = Clock::now() + (is_surplus_ ? kSurplusTime : kClosingTime);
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
  serving::Reservation arriving_;
  UnsentReply reply_;
  // Set while no socket operation is pending to own the connection.
  std::shared_ptr<Client> keep_self_alive_;
  Clock::time_point began_, deadline_;
  Phase phase_ = Phase::reading;
  bool is_surplus_, has_checked_head_ = false;
};

}  // namespace

bool open_connection(ServerContext& context, tcp::socket socket) {
  const bool is_surplus = context.is_full(socket);
  if (is_surplus && context.surplus.size() >= kMaxSurplus) context.surplus.front()->evict();
  std::make_shared<Client>(context, std::move(socket), is_surplus)->start();
  return !is_surplus;
}

bool ServerContext::is_full(tcp::socket& socket) const {
  return connections.size() - surplus.size() >= options.max_connections ||
         is_near_descriptor_limit(socket.native_handle());
}

void ServerContext::post_reply(Receiver* receiver) {
  const std::scoped_lock lock(mutex_);  // Also keeps the context from ending under the post.
  answered_.push_back(receiver);
  if (answered_.size() > 1) return;
  asio::post(io, [this] {
    std::unique_lock taking(mutex_);
    const auto ready = std::exchange(answered_, {});
    taking.unlock();
    for (Receiver* each : ready) each->on_reply();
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
