// The state of one request until its response is sent: its ids, its timing and its log line.
#pragma once

#include "jitney/request.h"
#include "runtime/serving/protocol/log.h"
#include "runtime/serving/protocol/text_api.h"

namespace jitney::protocol {

class Exchange {
 public:
  using Duration = std::chrono::steady_clock::duration;

  // Where an inference request spent its time. A phase that it did not reach is unset.
  struct Phases {
    std::optional<Duration> load, decode, queue, compute;
  };

  Exchange(const Request& request, Reply reply, const Log& log);

  // Logs the response, and keeps it until send().
  void set_response(Response response);
  void send() { reply_(std::move(response_)); }
  void answer(Response response) {
    set_response(std::move(response));
    send();
  }

  [[nodiscard]] Duration elapsed() const { return std::chrono::steady_clock::now() - arrived_; }

  [[nodiscard]] const std::string& request_id() const { return id_; }

  // For the response's CORS headers.
  std::string allowed_origin;
  Phases phases;
  // For the log: the `id` in an inference request's body, how many leading parts of the path name
  // a served model and version, and whether the body was decoded.
  std::string inference_id;
  size_t known_parts = 0;
  bool decoded = false;
  bool quotes_model = false;  // Users' code wrote the reply, which may so hold a client's data.
  // Also for the log: what answered the request, and the rows of the batch that it ran in.
  std::string model;
  std::optional<int64_t> version, batch_size;

 private:
  void write_to_log(const Response& response) const;

  Reply reply_;
  const Log* log_;
  std::string id_, method_, path_, trace_id_;
  bool is_grpc_ = false;
  std::optional<TextApi> text_api_;  // Its clients expect their own form of error.
  std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  Response response_;
};

}  // namespace jitney::protocol
