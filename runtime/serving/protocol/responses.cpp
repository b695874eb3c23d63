#include "runtime/serving/protocol/responses.h"

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/redaction.h"
#include "runtime/serving/servables/runners/runner.h"

namespace jitney {

void Response::for_each_header(
    const std::function<void(std::string_view, std::string_view)>& visit) const {
  if (!content_type.empty())
    visit("Content-Type", json_length ? "application/octet-stream" : content_type);
  for (const auto& [name, value] : headers) visit(name, value);
  if (json_length) visit(protocol::kJsonLengthHeader, std::to_string(*json_length));
  if (!content_encoding.empty()) visit("Content-Encoding", content_encoding);
  if (!request_id.empty()) visit("X-Request-ID", request_id);
  if (!server_timing.empty()) visit("Server-Timing", server_timing);
  if (content_type == protocol::kHtml) visit("X-Frame-Options", "DENY");
  if (status == 503 || status == 429) visit("Retry-After", "1");
  if (!allow.empty()) visit("Allow", allow);
  if (status == 401) visit("WWW-Authenticate", "Bearer");
  if (allowed_origin.empty()) return;
  visit("Access-Control-Allow-Origin", allowed_origin);
  visit("Access-Control-Allow-Headers", "*, Authorization");  // The wildcard leaves that one out.
  visit("Access-Control-Expose-Headers", "*");
  visit("Vary", "Origin");
}

namespace protocol {

Response error_response(int status, const std::string& message) {
  constexpr size_t kMaxMessage = 4000;  // It may quote a request, and no budget counts it.
  return {.status = status,
          .body = R"({"error":)" + quote(std::string_view(message).substr(0, kMaxMessage)) + "}"};
}

Response error_response(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const HttpError& refusal) {
    Response response = error_response(refusal.status, refusal.what());
    response.allow = refusal.allow;
    return response;
  } catch (const serving::ModelError& own) {
    return error_response(own.status, without_paths(own.what()));
  } catch (const InputError& input) {
    return error_response(400, without_paths(input.what()));
  } catch (const Overloaded& overloaded) {
    return error_response(503, overloaded.what());
  } catch (const TimedOut& late) {
    return error_response(504, late.what());
  } catch (const std::bad_alloc&) {
    return error_response(500, "the server ran out of memory; lower --max-queue-mb");
  } catch (const std::exception& other) {
    return error_response(500, without_paths(message_of(other)));
  }
}

}  // namespace protocol
}  // namespace jitney
