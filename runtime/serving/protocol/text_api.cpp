#include "runtime/serving/protocol/text_api.h"

#include "runtime/common/json.h"
#include "runtime/serving/protocol/path.h"

namespace jitney::protocol {
namespace {

json::object openai_error(int status, const json::value& message) {
  json::object error{{"message", message},
                     {"type", status >= 500 ? "server_error" : "invalid_request_error"},
                     {"param", nullptr},
                     {"code", nullptr}};
  if (status == 401) error["code"] = "invalid_api_key";
  if (status == 404) error["code"] = "model_not_found";
  return {{"error", std::move(error)}};
}

}  // namespace

std::optional<TextApi> text_api_of(const Request& request) {
  const std::string_view path = without_query(request.target);
  if (path == "/v1/embeddings") return TextApi::openai_embeddings;
  if (path == "/v1/rerank" || path == "/v2/rerank" || path == "/v3/rerank") {
    return TextApi::cohere_rerank;
  }
  if (path == "/rerank") return TextApi::tei_rerank;
  // KServe's first protocol posts to /v1/models/NAME:predict.
  const bool names_model = path.starts_with("/v1/models/") && request.method != "POST";
  if (path == "/v1/models" || names_model) return TextApi::openai_models;
  return std::nullopt;
}

void restate_error(TextApi api, Response& response) {
  if (!response.body.starts_with(R"({"error":)")) return;
  const json::value message = parse_json(response.body).at("error");
  const int status = response.status;
  const char* tei_type = status == 503 ? "overloaded" : status >= 500 ? "backend" : "validation";
  response.body = json::serialize(api == TextApi::cohere_rerank ? json::object{{"message", message}}
                                  : api == TextApi::tei_rerank
                                      ? json::object{{"error", message}, {"error_type", tei_type}}
                                      : openai_error(status, message));
}

}  // namespace jitney::protocol
