// Lines on stderr, as text or JSON. What clients sent is quoted in both.
#pragma once

#include <atomic>
#include <initializer_list>

#include "jitney/service.h"

namespace jitney::serving {

class Log {
 public:
  using Fields = std::initializer_list<std::pair<const char*, std::string_view>>;

  explicit Log(const ServerOptions& options)
      : format_(options.log_format), requests_(options.request_log) {}

  // Empty fields are left out.
  void write(std::string_view level, std::string_view message, Fields fields) const;

  // Whether a request with this status gets a line. A flood of failures gets only some.
  [[nodiscard]] bool wants(int status) const;
  [[nodiscard]] bool has_requests() const { return requests_ != RequestLog::none; }
  // Whether a request's line may hold what its client sent.
  [[nodiscard]] bool quotes_clients() const { return requests_ == RequestLog::all; }

 private:
  LogFormat format_;
  RequestLog requests_;
  mutable std::atomic<int64_t> second_ = 0, failures_ = 0;
};

}  // namespace jitney::serving
