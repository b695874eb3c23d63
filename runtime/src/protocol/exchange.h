// One request on its way to its response.
#pragma once

#include "protocol/compression.h"
#include "serving/log.h"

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

  // The `id` in an inference request's body, for the log.
  std::string inference_id;

 private:
  Reply reply_;
  const serving::Log* log_;
  std::string id_, line_;
  Encoding encoding_;
  std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  Response response_;
};

}  // namespace jitney::protocol
