#include "runtime/serving/protocol/responses.h"

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/redaction.h"

namespace jitney {

void Response::for_each_header(
    const std::function<void(std::string_view, std::string_view)>& visit) const {
  visit("Content-Type", json_length ? "application/octet-stream" : content_type);
  if (json_length) visit(protocol::kJsonLengthHeader, std::to_string(*json_length));
  if (!content_encoding.empty()) visit("Content-Encoding", content_encoding);
  if (!request_id.empty()) visit("X-Request-ID", request_id);
  if (status == 503 || status == 429) visit("Retry-After", "1");
  if (status == 401) visit("WWW-Authenticate", "Bearer");
  if (allowed_origin.empty()) return;
  visit("Access-Control-Allow-Origin", allowed_origin);
  visit("Access-Control-Allow-Headers", "*, Authorization");  // The wildcard leaves that one out.
  visit("Access-Control-Expose-Headers", "*");
  visit("Vary", "Origin");
}

namespace protocol {

Response error_response(int status, const std::string& message) {
  return {.status = status, .body = R"({"error":)" + quote(message) + "}"};
}

Response error_response(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const HttpError& refusal) {
    return error_response(refusal.status, refusal.what());
  } catch (const InputError& input) {
    return error_response(400, without_paths(input.what()));
  } catch (const Overloaded& overloaded) {
    return error_response(503, overloaded.what());
  } catch (const std::exception& other) {
    return error_response(500, without_paths(message_of(other)));
  }
}

}  // namespace protocol
}  // namespace jitney
