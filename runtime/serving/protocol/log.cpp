#include "runtime/serving/protocol/log.h"

#include <algorithm>
#include <cstdio>
#include <ctime>

#include "runtime/common/json.h"

namespace jitney::protocol {
namespace {

constexpr int64_t kFailuresPerSecond = 20;
constexpr size_t kMaxField = 2000;

std::string timestamp() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm parts{};
  char text[40];
  const size_t length = std::strftime(text, sizeof text, "%FT%T", gmtime_r(&now.tv_sec, &parts));
  std::snprintf(text + length, sizeof text - length, ".%03dZ",
                static_cast<int>(now.tv_nsec / 1000000));
  return text;
}

}  // namespace

void Log::write(std::string_view level, std::string_view message, Fields fields) const {
  const bool json = format_ == LogFormat::json;
  const std::string quoted = quote(message.substr(0, kMaxField));
  const bool plain = std::ranges::none_of(message, [](unsigned char c) { return c < ' '; });
  std::string line =
      json ? R"({"time":")" + timestamp() + R"(","level":)" + quote(level) + R"(,"message":)" +
                 quoted
           : timestamp().append(" ").append(level).append(" ").append(plain ? message : quoted);
  for (const auto& [name, value] : fields) {
    if (value.empty()) continue;
    line.append(json ? ",\"" : " ").append(name).append(json ? "\":" : "=");
    line += quote(value.substr(0, kMaxField));
  }
  line += json ? "}\n" : "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

bool Log::wants(int status) const {
  if (requests_ != RequestLog::failures) return requests_ == RequestLog::all;
  if (status < 400) return false;
  const int64_t now = std::time(nullptr);
  if (second_.exchange(now) != now) failures_ = 0;
  return ++failures_ <= kFailuresPerSecond;
}

}  // namespace jitney::protocol
