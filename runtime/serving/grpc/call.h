// One gRPC call, as bytes in and bytes out. It belongs to the I/O thread, and knows no HTTP/2.
#pragma once

#include <deque>

#include "runtime/serving/grpc/server.h"
#include "runtime/serving/http/connection.h"
#include "runtime/serving/protocol/memory.h"
#include "runtime/serving/scheduling/worker_pool.h"

namespace jitney::grpc {

// What all calls of a server share.
struct Shared {
  Shared(Handlers given, const ServerOptions& options)
      : handlers(std::move(given)),
        forwarder({.workers = 1, .max_jobs = options.max_connections}),
        decompressor({.workers = 1, .max_jobs = options.max_queue_requests}) {}

  Handlers handlers;
  WorkerPool forwarder, decompressor;
  size_t open_calls = 0;
};

struct Status {
  int code = 0;
  std::string message = {};  // Percent-encoded, as its header needs.
};

class Call : public std::enable_shared_from_this<Call> {
 public:
  class Transport {
   public:
    virtual ~Transport() = default;
    // The call has output, or its status.
    virtual void on_output(int32_t id) = 0;
    // The client may send this many more bytes.
    virtual void on_consumed(int32_t id, size_t bytes) = 0;
  };

  Call(http::ServerContext& context, Shared& shared, std::shared_ptr<Transport> transport,
       int32_t id);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  void on_header(std::string_view name, std::string_view value);
  void on_headers_end();
  void on_data(std::string_view bytes);
  void on_data_end();
  // Returns false if the client has not read a reply in time.
  [[nodiscard]] bool on_tick(http::Clock::time_point now);
  // Ends the requests that are still waiting or running.
  void cancel();

  [[nodiscard]] bool has_output() const;
  // Returns how many bytes it has written.
  size_t take_output(char* to, size_t room);
  // Null until the call has ended and all its output has been taken.
  [[nodiscard]] const Status* status() const;

 private:
  enum class Kind : uint8_t { infer, stream, live, ready, check, watch, management };
  struct Pending;

  [[nodiscard]] bool is_paused() const;
  [[nodiscard]] bool is_inside_message() const { return !prefix_.empty(); }
  void resume();
  size_t read_messages(std::string_view bytes);
  void on_message();
  Pending& add_pending();
  void decompress(Pending& pending, std::string message);
  void submit(Pending& pending, std::string message);
  void submit_inference(Pending& pending, std::string message);
  void send(Pending& pending, const Forward& forward, Request request);
  void on_reply(Pending& pending, Response response);
  void frame(Pending& pending);
  // Reads no more. The status follows the replies to the messages that were read.
  void finish(Status status);

  http::ServerContext& context_;
  Shared& shared_;
  std::shared_ptr<Transport> transport_;
  int32_t id_;
  Kind kind_ = Kind::management;
  std::string path_, encoding_;
  std::vector<std::pair<std::string, std::string>> headers_;
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);

  std::string prefix_, message_;  // Of the message that is arriving.
  size_t message_size_ = 0;
  std::string held_;  // What has arrived while the call was paused.
  serving::Reservation arriving_;
  bool is_reading_ = true, has_data_ended_ = false;
  const Pending* awaited_ = nullptr;  // No further message is read until this one is answered.

  std::deque<std::unique_ptr<Pending>> pending_;  // In the order of the requests.
  std::optional<std::string> last_health_;
  std::optional<Status> status_;
  http::Clock::time_point message_began_ = http::Clock::now(), last_reply_;
};

}  // namespace jitney::grpc
