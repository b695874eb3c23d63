#include "runtime/serving/grpc/connection.h"

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>

#include "runtime/serving/grpc/nghttp2.h"

namespace jitney::grpc {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using h2::nghttp2;
using http::Clock;
using namespace std::chrono_literals;

constexpr size_t kBufferBytes = 256 << 10;
// The memory budget limits what has arrived. The windows only hold back a paused stream.
constexpr uint32_t kStreamWindow = 2 << 20, kConnectionWindow = 1 << 30;
constexpr uint32_t kMaxOpenStreams = 1024;
// More frames than this wait only for a client that sends and never reads.
constexpr size_t kMaxQueuedFrames = 8 * size_t{kMaxOpenStreams};
// How long the calls that a client has already sent take to arrive, once it is told to go away.
constexpr auto kGoingAwayTime = 250ms;

class Client : public http::Connection,
               public Call::Transport,
               public std::enable_shared_from_this<Client> {
 public:
  Client(http::ServerContext& context, Shared& shared, tcp::socket socket)
      : context_(context), shared_(shared), socket_(std::move(socket)) {
    static const auto shared_by_all = configuration();
    const auto [callbacks, option] = shared_by_all;
    if (nghttp2().session_server_new2(&session_, callbacks, this, option) != 0) {
      throw std::bad_alloc();
    }
    const std::array<h2::Setting, 3> settings{{{h2::kMaxStreams, kMaxOpenStreams},
                                               {h2::kInitialWindow, kStreamWindow},
                                               {h2::kMaxFrame, kBufferBytes}}};
    nghttp2().submit_settings(session_, 0, settings.data(), settings.size());
    nghttp2().session_set_local_window_size(session_, 0, 0, kConnectionWindow);
    context_.connections.insert(this);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() override {  // NOLINT(bugprone-exception-escape): nghttp2 is loaded by now.
    context_.connections.erase(this);
    nghttp2().session_del(session_);
  }

  void start() {
    write_soon();
    wait_for_input();
  }

  void on_tick(Clock::time_point now) override {
    if (!socket_.is_open()) return;
    const auto self = shared_from_this();
    if (now >= close_at_ || (is_writing_ && now >= write_deadline_)) return close();
    for (auto& [id, stream] : streams_) {
      if (stream.call->on_tick(now)) continue;
      nghttp2().submit_rst_stream(session_, 0, id, h2::kCancel);
      stream.call->cancel();
      write_soon();
    }
    if (streams_.empty() && now >= idle_deadline_) go_away();
    if (now >= last_call_at_) {
      last_call_at_ = Clock::time_point::max();
      nghttp2().submit_goaway(session_, 0, nghttp2().session_get_last_proc_stream_id(session_),
                              h2::kNoError, nullptr, 0);
      write_soon();
    }
  }

  void close_when_idle() override {
    go_away();
    close_at_ = std::min(close_at_, context_.give_up_at + 2s);
  }

  void on_output(int32_t id) override {
    with_output_.push_back(id);
    write_soon();
  }

  void on_consumed(int32_t id, size_t bytes) override {
    nghttp2().session_consume_stream(session_, id, bytes);
    write_soon();
  }

 private:
  struct Stream {
    std::shared_ptr<Call> call;
    bool has_headers = false, has_responded = false;
  };

  // Runs one of nghttp2's callbacks, through which no exception may pass.
  template <class F>
  static int on_stream(void* user, int32_t id, const F& work) {
    auto& streams = static_cast<Client*>(user)->streams_;
    try {
      if (const auto found = streams.find(id); found != streams.end()) work(found->second);
      return 0;
    } catch (const std::exception&) {
      return h2::kCallbackFailure;
    }
  }

  static std::pair<h2::Callbacks*, h2::Option*> configuration() {
    using h2::FrameHead;
    using h2::Session;
    const h2::Library& library = nghttp2();
    h2::Callbacks* callbacks = nullptr;
    h2::Option* option = nullptr;
    if (library.session_callbacks_new(&callbacks) != 0 || library.option_new(&option) != 0) {
      throw std::bad_alloc();
    }
    library.option_set_no_auto_window_update(option, 1);
    library.session_callbacks_set_on_begin_headers_callback(
        callbacks, [](Session*, const FrameHead* frame, void* user) {
          return static_cast<Client*>(user)->open_stream(frame->stream);
        });
    library.session_callbacks_set_on_header_callback(
        callbacks, [](Session*, const FrameHead* frame, const char* name, size_t name_length,
                      const char* value, size_t value_length, uint8_t, void* user) {
          return on_stream(user, frame->stream, [&](Stream& stream) {
            if (stream.has_headers) return;
            stream.call->on_header({name, name_length}, {value, value_length});
          });
        });
    library.session_callbacks_set_on_data_chunk_recv_callback(
        callbacks,
        [](Session* session, uint8_t, int32_t id, const char* data, size_t size, void* user) {
          nghttp2().session_consume_connection(session, size);
          return on_stream(user, id, [&](Stream& stream) { stream.call->on_data({data, size}); });
        });
    library.session_callbacks_set_on_frame_recv_callback(
        callbacks, [](Session*, const FrameHead* frame, void* user) {
          if (frame->type != h2::kData && frame->type != h2::kHeaders) return 0;
          return on_stream(user, frame->stream, [&](Stream& stream) {
            if (!std::exchange(stream.has_headers, true)) stream.call->on_headers_end();
            if ((frame->flags & h2::kEndStream) != 0) stream.call->on_data_end();
          });
        });
    library.session_callbacks_set_on_frame_send_callback(
        callbacks, [](Session* session, const FrameHead* frame, void*) {
          // A call that has its status needs no more of the request.
          if (frame->type == h2::kHeaders && (frame->flags & h2::kEndStream) != 0 &&
              nghttp2().session_get_stream_remote_close(session, frame->stream) == 0) {
            nghttp2().submit_rst_stream(session, 0, frame->stream, h2::kNoError);
          }
          return 0;
        });
    library.session_callbacks_set_on_stream_close_callback(
        callbacks, [](Session*, int32_t id, uint32_t, void* user) {
          auto& self = *static_cast<Client*>(user);
          const int result = on_stream(user, id, [](Stream& stream) { stream.call->cancel(); });
          self.streams_.erase(id);
          self.idle_deadline_ = http::after(self.context_.options.io_timeout);
          return result;
        });
    return {callbacks, option};
  }

  int open_stream(int32_t id) {
    try {
      if (streams_.contains(id)) return 0;
      streams_.emplace(id,
                       Stream{std::make_shared<Call>(context_, shared_, shared_from_this(), id)});
      return 0;
    } catch (const std::bad_alloc&) {
      return h2::kCallbackFailure;
    }
  }

  // Waits without a buffer, so that an idle connection holds none.
  void wait_for_input() {
    socket_.async_wait(tcp::socket::wait_read,
                       [self = shared_from_this()](const error_code& error) {
                         error ? self->close() : self->read();
                       });
  }

  void read() {
    thread_local std::vector<char> buffer(kBufferBytes);
    error_code error;
    const size_t count = socket_.read_some(asio::buffer(buffer), error);
    if (error == asio::error::would_block) return wait_for_input();
    if (error || nghttp2().session_mem_recv(session_, buffer.data(), count) < 0 ||
        nghttp2().session_get_outbound_queue_size(session_) > kMaxQueuedFrames) {
      return close();
    }
    write_soon();
    asio::post(context_.io, [self = shared_from_this()] { self->read(); });
  }

  // Replies that arrive together leave in one write.
  void write_soon() {
    if (std::exchange(will_write_, true)) return;
    asio::post(context_.io, [self = shared_from_this()] {
      self->will_write_ = false;
      self->write();
    });
  }

  void respond(int32_t id, Stream& stream) {
    if (stream.has_responded) {
      nghttp2().session_resume_data(session_, id);
      return;
    }
    const Status* status = stream.call->status();
    if (status == nullptr && !stream.call->has_output()) return;
    stream.has_responded = true;
    const std::string code = status == nullptr ? "" : std::to_string(status->code);
    const std::array<h2::Header, 5> headers{
        {{":status", "200"},
         {"content-type", "application/grpc"},
         {"grpc-accept-encoding", "identity,deflate,gzip"},
         {"grpc-status", code},
         {"grpc-message", status == nullptr ? std::string_view("") : status->message}}};
    const h2::DataSource source{nullptr, give_output};
    nghttp2().submit_response(session_, id, headers.data(), status == nullptr ? 3 : 5,
                              status == nullptr ? &source : nullptr);
  }

  static ssize_t give_output(h2::Session* session, int32_t id, char* to, size_t room,
                             uint32_t* flags, void*, void* user) {
    ssize_t result = h2::kDeferred;
    const int failure = on_stream(user, id, [&](Stream& stream) {
      const size_t count = stream.call->take_output(to, room);
      const Status* status = stream.call->status();
      if (count > 0 || status != nullptr) result = static_cast<ssize_t>(count);
      if (status == nullptr) return;
      *flags |= h2::kEndOfData | h2::kTrailersFollow;
      const std::string code = std::to_string(status->code);
      const std::array<h2::Header, 2> trailers{
          {{"grpc-status", code}, {"grpc-message", status->message}}};
      nghttp2().submit_trailer(session, id, trailers.data(), status->code == 0 ? 1 : 2);
    });
    return failure != 0 ? failure : result;
  }

  void write() {
    if (is_writing_ || !socket_.is_open()) return;
    for (const int32_t id : std::exchange(with_output_, {})) {
      if (const auto found = streams_.find(id); found != streams_.end()) respond(id, found->second);
    }
    while (output_.size() < kBufferBytes) {
      const char* bytes = nullptr;
      const ssize_t count = nghttp2().session_mem_send(session_, &bytes);
      if (count < 0) return close();
      if (count == 0) break;
      output_.append(bytes, count);
    }
    if (output_.empty()) return close_if_finished();
    is_writing_ = true;
    write_deadline_ = http::after(context_.options.io_timeout);
    asio::async_write(socket_, asio::buffer(output_),
                      [self = shared_from_this()](const error_code& error, size_t) {
                        self->is_writing_ = false;
                        std::string().swap(self->output_);
                        error ? self->close() : self->write();
                      });
  }

  // The client first hears that it should start no more calls, and later which was the last.
  void go_away() {
    if (std::exchange(is_going_away_, true)) return;
    nghttp2().submit_shutdown_notice(session_);
    last_call_at_ = Clock::now() + kGoingAwayTime;
    write_soon();
  }

  void close_if_finished() {
    if (nghttp2().session_want_read(session_) != 0 || nghttp2().session_want_write(session_) != 0) {
      return;
    }
    // Closing on unread data would reset the connection, and the client would lose replies.
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);  // NOLINT(bugprone-unused-return-value)
    close_at_ = std::min(close_at_, Clock::now() + kGoingAwayTime);
  }

  void close() {
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value)
    for (const auto& [id, stream] : std::exchange(streams_, {})) stream.call->cancel();
  }

  http::ServerContext& context_;
  Shared& shared_;
  tcp::socket socket_;
  h2::Session* session_ = nullptr;
  std::unordered_map<int32_t, Stream> streams_;  // Each call keeps this connection alive.
  std::vector<int32_t> with_output_;
  std::string output_;
  bool will_write_ = false, is_writing_ = false, is_going_away_ = false;
  Clock::time_point idle_deadline_ = http::after(context_.options.io_timeout), write_deadline_;
  Clock::time_point last_call_at_ = Clock::time_point::max(), close_at_ = Clock::time_point::max();
};

}  // namespace

bool open_connection(http::ServerContext& context, Shared& shared, tcp::socket socket) {
  if (context.is_full(socket)) return false;
  std::make_shared<Client>(context, shared, std::move(socket))->start();
  return true;
}

}  // namespace jitney::grpc
