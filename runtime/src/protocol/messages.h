// Requests and responses, as the protocol sees them: with no socket in sight.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace jitney::protocol {

// The header that says how many bytes of a body are JSON. Tensors follow them.
constexpr const char* kJsonLengthHeader = "Inference-Header-Content-Length";

struct Request {
  std::string method, target;
  std::optional<std::string> json_length, content_encoding;
  std::string body;
};

struct Response {
  int status = 200;
  std::string body;
  std::optional<size_t> json_length = std::nullopt;  // Set if tensors follow the JSON.
};

// Called once for each request, from any thread.
using Reply = std::function<void(Response)>;

Response error_response(int status, const std::string& message);

}  // namespace jitney::protocol
