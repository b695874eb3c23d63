#include "runtime/serving/protocol/redaction.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "runtime/serving/protocol/path.h"

namespace jitney::protocol {
namespace {

constexpr std::string_view kQuotes = "'\"`";
constexpr std::string_view kDelimiters = " \t\r\n'\"`()[]<>,;=";
constexpr std::string_view kMethods[] = {"GET",   "HEAD",   "POST",   "PUT",
                                         "PATCH", "DELETE", "OPTIONS"};
constexpr std::string_view kRouteWords[] = {
    "v2",           "health",      "live",   "ready",   "models",     "versions",
    "infer",        "stats",       "config", "metrics", "index",      "repository",
    "load",         "unload",      "plan",   "status",  "ping",       "predictions",
    "explanations", "invocations", "v1",     "v3",      "embeddings", "rerank"};

bool is_one_of(char c, std::string_view characters) {
  return characters.find(c) != std::string_view::npos;
}

// Routes and the names of ONNX nodes also begin with a slash, but not with a folder of the root.
bool begins_in_root_folder(std::string_view text) {
  static const auto folders = [] {
    std::set<std::string, std::less<>> names;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator("/", ignored)) {
      names.insert(entry.path().filename().string());
    }
    return names;
  }();
  const size_t end = text.find('/', 1);
  return end != std::string_view::npos && folders.contains(text.substr(1, end - 1));
}

}  // namespace

std::string without_paths(std::string_view message) {
  std::string result;
  size_t copied = 0;
  for (size_t at = message.find('/'); at != std::string_view::npos;
       at = message.find('/', at + 1)) {
    const char before = at == 0 ? ' ' : message[at - 1];
    if (!is_one_of(before, kDelimiters) && before != ':') continue;
    if (!begins_in_root_folder(message.substr(at))) continue;
    // A path between quotes may hold spaces.
    const size_t end = is_one_of(before, kQuotes) ? message.find(before, at)
                                                  : message.find_first_of(kDelimiters, at);
    result += message.substr(copied, at - copied);
    at = message.rfind('/', end);
    copied = at + 1;
  }
  return result.append(message.substr(copied));
}

std::string redacted_route(std::string_view method, std::string_view target, size_t known_parts) {
  std::string route(std::ranges::count(kMethods, method) > 0 ? method : "*");
  route += ' ';
  const Path path = split_path(target);
  for (size_t i = 0; i < path.size(); ++i) {
    const bool known = i < known_parts || std::ranges::count(kRouteWords, path[i]) > 0;
    route.append("/").append(known ? path[i] : "*");
  }
  return path.empty() ? route + '/' : route;
}

std::string redacted_error(int status, std::string_view message, bool decoded) {
  switch (status) {
    case 401:
      return "the API key is missing or wrong";
    case 403:
      return "the Origin or the Host is not allowed, or model control is off";
    case 404:
      return "there is no such route, model or version";
    case 405:
      return "the route does not take this method";
    case 413:
      return "the request is over a limit on its size";
    case 415:
      return "the body's format or compression is not supported";
    default:
      break;
  }
  if (status < 500) {
    return decoded ? "the inputs do not fit the model, or it failed on them"
                   : "the request is malformed, or its model is not loaded";
  }
  // The server wrote these messages itself, and put any name from a request between quotes.
  const size_t open = message.find(" '");
  if (open == std::string_view::npos) return std::string(message);
  return std::string(message.substr(0, open))
      .append(" '*")
      .append(message.substr(message.rfind('\'')));
}

}  // namespace jitney::protocol
