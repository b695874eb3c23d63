#include "runtime/serving/protocol/torchserve.h"

#include <cctype>

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/common/text_arrays.h"
#include "runtime/serving/protocol/inference.h"
#include "runtime/serving/protocol/memory.h"

namespace jitney::protocol {
namespace {

bool is_header(std::string_view name, std::string_view wanted) {
  return std::ranges::equal(name, wanted, [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  });
}

// A header's bytes need not be UTF-8. HTTP reads them as Latin-1.
std::string from_latin1(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte < 0x80 ? byte : 0x80 | (byte & 0x3F));
  }
  return text;
}

// What the handler learns of the HTTP request, besides its body. The server's own key is left out.
std::string http_parameters(const Request& request, const Path& path, bool has_key) {
  json::object headers;
  if (request.for_each_header) {
    request.for_each_header([&](std::string_view name, std::string_view value) {
      if (has_key && (is_header(name, "Authorization") || is_header(name, "X-API-Key"))) return;
      headers[from_latin1(name)] = from_latin1(value);
    });
  }
  std::string rest;
  for (size_t i = 3; i < path.size(); ++i) rest.append(i > 3 ? "/" : "").append(path[i]);
  headers["url_path"] = is_utf8(rest) ? rest : from_latin1(rest);
  headers["explain"] = path[0] == "explanations" ? "True" : "False";
  return json::serialize(json::object{{"http_headers", std::move(headers)}});
}

// The worker has checked the status, and that the headers are safe to send.
Response handlers_response(const serving::Outcome& outcome, Reservation& memory) {
  if (outcome.error) std::rethrow_exception(outcome.error);
  if (outcome.http.empty()) throw HttpError(404, "the model is no longer a TorchServe archive");
  const std::string& body = outcome.outputs.at(0).value.toListRef().at(0).toStringRef();
  memory.set(0);
  reserve(memory, body.size());
  const json::value http = parse_json(outcome.http);
  Response response{.status = http.at(0).to_number<int>(), .body = body, .content_type = {}};
  for (const auto& header : http.at(1).as_object()) {
    response.headers.emplace_back(header.key(), text_of(header.value()));
  }
  return response;
}

std::string only_archive(const serving::Catalog& catalog) {
  std::vector<std::string> names;
  for (const auto& [name, entry] : catalog) {
    if (entry.archive() != nullptr) names.push_back(name);
  }
  if (names.size() != 1) fail<InputError>("Parameter model_name is required.");
  return names.front();
}

}  // namespace

Response torchserve_error(const std::exception_ptr& error) {
  Response response = error_response(error);
  json::object body = parse_json(response.body).as_object();
  const std::string message = text_of(body.at("error"));
  const bool is_models = serving::is_model_error(error);
  body["code"] = response.status;
  body["type"] = is_models                              ? "InternalServerException"
                 : message.starts_with("Model version") ? "ModelVersionNotFoundException"
                 : message.starts_with("Model not")     ? "ModelNotFoundException"
                 : response.status == 404               ? "ResourceNotFoundException"
                 : response.status == 405               ? "MethodNotAllowedException"
                 : response.status == 503               ? "ServiceUnavailableException"
                 : response.status < 500                ? "BadRequestException"
                                                        : "InternalServerException";
  body["message"] = message;
  response.body = json::serialize(body);
  return response;
}

std::string archive_named(const serving::Catalog& catalog, const std::string& name,
                          const std::optional<std::string>& version) {
  const auto entry = catalog.find(name);
  if (version && catalog.contains(name + "@" + *version)) return name + "@" + *version;
  if (entry == catalog.end()) throw HttpError(404, "Model not found: " + name);
  const serving::Servable* served = entry->second.archive();
  if (served == nullptr && !entry->second.versions.empty()) {
    throw HttpError(404, c10::str("Model not found: ", name, " is not a TorchServe archive; use ",
                                  "/v2/models/", name, "/infer"));
  }
  if (served == nullptr && !entry->second.is_available()) {
    if (entry->second.is_loading) fail<Overloaded>("model '", name, "' is still loading");
    throw HttpError(404, c10::str("Model not found: ", name,
                                  " is not loaded: ", entry->second.problem.value_or("")));
  }
  if (version && served != nullptr &&
      text_of(parse_json(served->archive).at("modelVersion")) != *version) {
    throw HttpError(404,
                    c10::str("Model version: ", *version, " does not exist for model: ", name));
  }
  return name;
}

bool TorchServeRoutes::has(const Path& path) {
  constexpr std::string_view kFirstParts[] = {"ping", "predictions", "explanations", "invocations",
                                              "models"};
  return !path.empty() && std::ranges::count(kFirstParts, path[0]) > 0;
}

std::optional<Response> TorchServeRoutes::route(const Path& path, Request& request,
                                                Exchange& exchange) const {
  try {
    if (path[0] == "models") return manage(path, request, exchange);
    if (path[0] != "ping") return predict(path, request, exchange), std::nullopt;
    const bool is_healthy = is_ready && std::ranges::all_of(catalog, [](const auto& entry) {
                              const serving::Servable* served = entry.second.archive();
                              return served == nullptr || served->is_ready();
                            });
    // Scripts look for this very text.
    return Response{
        .status = is_healthy ? 200 : 500,
        .body = c10::str("{\n  \"status\": \"", is_healthy ? "Healthy" : "Unhealthy", "\"\n}\n")};
  } catch (const std::exception&) {
    return torchserve_error(std::current_exception());
  }
}

void TorchServeRoutes::predict(const Path& path, Request& request, Exchange& exchange) const {
  std::string name;
  std::optional<std::string> version;
  if (path[0] == "invocations") {
    name = split_query(request.target)["model_name"];
    if (name.empty()) name = only_archive(catalog);
  } else {
    if (path.size() < 2) throw HttpError(404, "name the model, as in /predictions/NAME");
    name = path[1];
    if (path.size() > 2) version = path[2];
  }
  name = archive_named(catalog, name, version);
  exchange.known_parts = 2;
  if (request.method != "POST" && request.method != "PUT" && request.method != "GET") {
    throw HttpError(405, c10::str(request.method, " is not allowed here; use POST"),
                    "POST, PUT, GET");
  }
  const auto memory = std::make_shared<Reservation>(budget);
  std::string parameters = http_parameters(request, path, has_key);
  reserve(*memory, kRequestOverhead + parameters.size() + request.body.size());
  exchange.model = name;
  exchange.decoded = true;
  serving::Call call{.inputs = {{"body", nest_text({c10::IValue(std::move(request.body))}, {1})}},
                     .options = {.abandoned = std::move(request.abandoned)},
                     .id = exchange.request_id(),
                     .parameters = std::move(parameters)};
  call.done = [memory, own = std::make_shared<Exchange>(std::move(exchange)),
               queued = serving::Clock::now()](const serving::Outcome& outcome) {
    if (outcome.started) {
      own->phases.queue = *outcome.started - queued;
      own->phases.compute = serving::Clock::now() - *outcome.started;
      own->batch_size = outcome.batch_rows;
    }
    own->quotes_model = !outcome.error || serving::is_model_error(outcome.error);
    Response response;
    try {
      response = handlers_response(outcome, *memory);
      response.memory = memory;
    } catch (const std::exception&) {
      response = torchserve_error(std::current_exception());
    }
    own->answer(std::move(response));
  };
  dispatcher.submit(name, std::nullopt, std::move(call));
}

}  // namespace jitney::protocol
