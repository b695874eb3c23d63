// One request on its way to its response.
#pragma once

#include "runtime/serving/protocol/compression.h"
#include "runtime/serving/servables/log.h"

namespace jitney::protocol {

class Exchange {
 public:
  Exchange(const Request& request, Reply reply, const serving::Log& log);

  // Compresses it and logs it.
  void prepare(Response response);
  void send() { reply_(std::move(response_)); }
  void answer(Response response) {
    prepare(std::move(response));
    send();
  }

  // For the response's CORS headers.
  std::string allowed_origin;
  // For the log: the `id` in an inference request's body, how many leading parts of the path name
  // a served model and version, and whether the body was decoded.
  std::string inference_id;
  size_t known_parts = 0;
  bool decoded = false;

 private:
  void write_to_log(const Response& response) const;

  Reply reply_;
  const serving::Log* log_;
  std::string id_, method_, path_;
  Encoding encoding_;
  std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  Response response_;
};

}  // namespace jitney::protocol
