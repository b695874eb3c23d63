// HTTP requests and responses, apart from any socket.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jitney/error.h"

namespace jitney {

// The routes that a port has: all, or one of TorchServe's three kinds.
enum class Routes : uint8_t { all, inference, management, metrics };

using HeaderVisitor = std::function<void(std::string_view name, std::string_view value)>;

struct Request {
  std::string method, target, body;
  // Looks a header up, ignoring the case of its name. Not used after Service::handle() returns.
  std::function<std::optional<std::string_view>(std::string_view name)> header;
  std::function<bool()> abandoned = nullptr;  // As in CallOptions.
  // Set this if more requests may follow at once: no worker wakes until Service::flush().
  bool defer_flush = false;
  // The request came to a loopback address, so its Host header must not name another machine.
  bool loopback = false;
  Routes routes = Routes::all;
  // If set, TorchServe handlers see the headers. Not used after Service::handle() returns.
  std::function<void(const HeaderVisitor&)> for_each_header = nullptr;
};

struct Response {
  int status = 200;
  std::string body;
  std::optional<size_t> json_length = std::nullopt;  // Set if tensors follow the JSON.
  std::string_view content_type = "application/json";
  std::string_view content_encoding = {};
  std::string request_id = {};
  std::string allowed_origin = {};  // If not empty, the response has CORS headers for this origin.
  std::string_view allow = {};      // For a 405: the methods that the route takes.
  std::string server_timing = {};   // For an inference: the time that each phase took.
  // The body's share of the service's memory budget. Keep it until the body has been sent.
  std::shared_ptr<const void> memory = nullptr;
  // From a TorchServe handler. `content_type` is then empty.
  std::vector<std::pair<std::string, std::string>> headers = {};

  // Visits every header except Content-Length.
  JITNEY_API void for_each_header(
      const std::function<void(std::string_view name, std::string_view value)>& visit) const;
};

// Called once for each request, from any thread. Must not throw.
using Reply = std::function<void(Response)>;

}  // namespace jitney
