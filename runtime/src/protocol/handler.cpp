#include "protocol/handler.h"

#include <charconv>

#include "json.h"
#include "protocol/encode.h"
#include "text.h"
#include "values.h"

namespace jitney::protocol {
namespace {

using Path = std::vector<std::string>;

// The percent-decoded parts of a target's path.
Path split_path(std::string_view target) {
  target = target.substr(0, target.find('?'));
  Path parts;
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i] == '/') continue;
    if (i == 0 || target[i - 1] == '/') parts.emplace_back();
    unsigned char byte = 0;
    const char* digits = target.data() + i + 1;
    const bool escaped = target[i] == '%' && i + 2 < target.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    parts.back() += escaped ? static_cast<char>(byte) : target[i];
    if (escaped) i += 2;
  }
  return parts;
}

// The one place where errors become statuses.
template <class F>
auto or_error_response(const F& respond) -> decltype(respond()) {
  try {
    return respond();
  } catch (const InputError& error) {
    return error_response(400, error.what());
  } catch (const Overloaded& error) {
    return error_response(503, error.what());
  } catch (const std::exception& error) {
    return error_response(500, message_of(error));
  }
}

void check_servable(const std::string& name, const Model& model) {
  if (name.empty() || !is_utf8(name)) {
    fail<Error>("cannot serve a model named ", quote(name), "; give it a name in UTF-8");
  }
  const auto check = [&](const c10::Argument& value, const std::string& subject) {
    const c10::TypePtr type = find_unflattenable(value.type());
    if (!type || value.default_value()) return;
    fail<Error>("cannot serve '", name, "': ", subject, " holds a ", type->annotation_str(),
                ", which the protocol cannot carry; use tensors, numbers and strings, or tuples, "
                "lists and dicts of them");
  };
  for (const c10::Argument& argument : model.schema().arguments()) {
    check(argument, "its input '" + argument.name() + "'");
  }
  check(model.schema().returns().at(0), "its result");
}

Response wrong_method(const Request& request, const char* right) {
  return error_response(405, c10::str(request.method, " is not allowed here; use ", right));
}

Response no_route(const Request& request) {
  return error_response(404, c10::str("there is no route ", request.target.substr(0, 200),
                                      "; try GET /v2/models/NAME or POST /v2/models/NAME/infer"));
}

}  // namespace

Handler::Handler(std::map<std::string, Model> models, WorkerPool& workers)
    : models_(std::move(models)), workers_(workers) {
  for (const auto& [name, model] : models_) check_servable(name, model);
}

void Handler::handle(const Request& request, const Reply& reply) const {
  if (auto response = or_error_response([&] { return route(request, reply); })) {
    reply(std::move(*response));
  }
}

std::optional<Response> Handler::route(const Request& request, const Reply& reply) const {
  const auto on_get = [&](Response response) {
    const bool reads = request.method == "GET" || request.method == "HEAD";
    return reads ? std::move(response) : wrong_method(request, "GET");
  };
  Path path = split_path(request.target);
  if (path.size() < 3 || path[0] != "v2" || path[1] != "models") {
    if (path == Path{"v2"}) return on_get(encode_server_metadata());
    if (path == Path{"v2", "health", "live"}) return on_get({.body = R"({"live":true})"});
    if (path == Path{"v2", "health", "ready"}) {
      return on_get({.body = R"({"live":true,"ready":true})"});
    }
    return no_route(request);
  }

  const auto found = models_.find(path[2]);
  if (found == models_.end()) {
    return error_response(404, c10::str("there is no model '", path[2], "'; the models are: ",
                                        join(models_, [](const auto& m) { return m.first; })));
  }
  const std::string& name = found->first;
  path.erase(path.begin(), path.begin() + 3);
  if (path.size() >= 2 && path[0] == "versions") {
    if (path[1] != kModelVersion) {
      return error_response(404, c10::str("model '", name, "' has no version '", path[1],
                                          "'; its version is ", kModelVersion));
    }
    path.erase(path.begin(), path.begin() + 2);
  }
  if (path.empty()) return on_get(encode_model_metadata(name, found->second.signature()));
  if (path.size() == 1 && path[0] == "ready") {
    return on_get({.body = R"({"name":)" + quote(name) + R"(,"ready":true})"});
  }
  if (path.size() != 1 || path[0] != "infer") return no_route(request);
  if (request.method != "POST") return wrong_method(request, "POST");
  if (request.content_encoding.value_or("identity") != "identity") {
    return error_response(415, "this server takes no compressed body; send it uncompressed");
  }

  Inference inference = decode_inference(request);
  const size_t bytes = inference.bytes;
  workers_.submit(bytes, [found, reply, inference = std::move(inference)]() mutable {
    reply(or_error_response([&] {
      // Each request starts from the saved state, so that no client sees another's.
      const NamedValues outputs = found->second.stream().infer(std::move(inference.inputs));
      return encode_inference(found->first, inference.format, outputs);
    }));
  });
  return std::nullopt;
}

}  // namespace jitney::protocol
