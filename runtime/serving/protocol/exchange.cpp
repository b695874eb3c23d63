#include "runtime/serving/protocol/exchange.h"

#include <algorithm>
#include <charconv>
#include <random>

#include "runtime/common/json.h"
#include "runtime/serving/protocol/grpc_messages.h"
#include "runtime/serving/protocol/path.h"
#include "runtime/serving/protocol/redaction.h"

namespace jitney::protocol {
namespace {

// Returns the client's request id if it is safe to echo in a header, and otherwise a new id.
std::string request_id(std::optional<std::string_view> given) {
  if (given && !given->empty() && given->size() <= 128 &&
      std::ranges::all_of(*given, [](char c) { return c > ' ' && c <= '~'; })) {
    return std::string(*given);
  }
  static std::atomic<uint64_t> next = (uint64_t{std::random_device()()} | 1U << 31) << 24;
  char digits[16];
  return {digits, std::to_chars(digits, std::end(digits), next++, 16).ptr};
}

// The trace id in a W3C traceparent header: VERSION-TRACE-PARENT-FLAGS. Empty if that is invalid.
std::string_view trace_id_in(std::string_view header) {
  constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  const auto fits = [](char given, char form) {
    return form == '-' ? given == '-'
                       : (given >= '0' && given <= '9') || (given >= 'a' && given <= 'f');
  };
  if (!std::ranges::equal(header.substr(0, kForm.size()), kForm, fits)) return {};
  const std::string_view version = header.substr(0, 2), trace = header.substr(3, 32);
  const auto is_zero = [](std::string_view id) { return id.find_first_not_of('0') == id.npos; };
  // Only a later version may have more fields.
  const bool ends =
      header.size() == kForm.size() || (version != "00" && header[kForm.size()] == '-');
  return ends && version != "ff" && !is_zero(trace) && !is_zero(header.substr(36, 16)) ? trace : "";
}

Log::Value milliseconds(std::optional<Exchange::Duration> time) {
  if (!time) return {};
  return static_cast<double>(std::chrono::round<std::chrono::microseconds>(*time).count()) / 1000;
}

// The value of the Server-Timing header. It is written for every inference, so without floats.
std::string server_timing(const Exchange::Phases& phases) {
  std::string text;
  const auto add = [&](const char* name, std::optional<Exchange::Duration> time) {
    if (!time) return;
    const int64_t micros = std::chrono::round<std::chrono::microseconds>(*time).count();
    text.reserve(80);
    text.append(text.empty() ? "" : ", ").append(name).append(";dur=");
    text.append(std::to_string(micros / 1000)).append(".");
    text.append(std::to_string(1000 + micros % 1000), 1);
  };
  add("load", phases.load);
  add("decode", phases.decode);
  add("queue", phases.queue);
  add("compute", phases.compute);
  return text;
}

}  // namespace

Exchange::Exchange(const Request& request, Reply reply, const Log& log)
    : reply_(std::move(reply)),
      log_(&log),
      id_(protocol::request_id(request.header("X-Request-ID"))),
      text_api_(text_api_of(request)) {
  if (!log.has_requests()) return;
  method_ = request.method;
  path_ = without_query(request.target).substr(0, 200);
  trace_id_ = trace_id_in(request.header("traceparent").value_or(""));
  is_grpc_ = request.header("Content-Type") == kGrpcMessageType;
}

void Exchange::set_response(Response response) {
  if (log_->wants(response.status)) write_to_log(response);
  if (text_api_ && response.status >= 400) restate_error(*text_api_, response);
  response_ = std::move(response);
  response_.request_id = std::move(id_);
  response_.allowed_origin = std::move(allowed_origin);
  response_.server_timing = server_timing(phases);
}

void Exchange::write_to_log(const Response& response) const {
  const auto number = [](std::optional<int64_t> value) {
    return value ? Log::Value(*value) : Log::Value();
  };
  const bool verbatim = log_->quotes_clients();
  std::string error;
  if (quotes_model && (!verbatim || response.content_type.empty())) {
    if (response.status >= 400) error = "the model's own code reported an error";
  } else if (response.body.starts_with(R"({"error":)")) {
    error = text_of(parse_json(response.body).at("error"));
    if (!verbatim) error = redacted_error(response.status, error, decoded);
  }
  log_->write(
      response.status < 400    ? "info"
      : response.status == 500 ? "error"
                               : "warning",
      "request",
      {{"request_id", id_},
       {"trace_id", trace_id_},
       {"id", verbatim ? inference_id : ""},
       {"route", verbatim ? method_ + " " + path_ : redacted_route(method_, path_, known_parts)},
       {"protocol", is_grpc_ ? "grpc" : "http"},
       {"model", model},
       {"version", number(version)},
       {"status", number(response.status)},
       {"ms", milliseconds(elapsed())},
       {"load_ms", milliseconds(phases.load)},
       {"decode_ms", milliseconds(phases.decode)},
       {"queue_ms", milliseconds(phases.queue)},
       {"compute_ms", milliseconds(phases.compute)},
       {"batch_size", number(batch_size)},
       {"error", error}});
}

}  // namespace jitney::protocol
