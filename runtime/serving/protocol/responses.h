// Turns errors into HTTP responses.
#pragma once

#include "jitney/request.h"

namespace jitney::protocol {

// The header that says how many bytes of a body are JSON. Tensors follow them.
constexpr const char* kJsonLengthHeader = "Inference-Header-Content-Length";

// An error that carries its own HTTP status.
class HttpError : public Error {
 public:
  HttpError(int code, const std::string& message) : Error(message), status(code) {}
  int status;
};

Response error_response(int status, const std::string& message);
// The one place where errors become statuses.
Response error_response(const std::exception_ptr& error);

}  // namespace jitney::protocol
