#include "runtime/serving/protocol/handler.h"

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/describe.h"
#include "runtime/serving/protocol/responses.h"
#include "runtime/serving/protocol/status.h"
#include "runtime/serving/protocol/torchserve.h"

namespace jitney::protocol {
namespace {

using serving::Servable;

// With more models than this stuck in calls at once, the others wait for a call's time limit.
constexpr int kSpareWorkers = 8;
// Triton's words, which its clients look for.
constexpr const char* kUnknownModel = "Request for unknown model: ";

bool is(const Path& path, std::initializer_list<std::string_view> parts) {
  return std::ranges::equal(path, parts);
}

bool is_health(const Path& path) {
  return is(path, {"v2", "health", "live"}) || is(path, {"v2", "health", "ready"});
}

// A firewall may open the port for inference and not the others, so each has only its own routes.
bool is_on_port(const Path& path, Routes routes) {
  if (routes == Routes::all) return true;
  if (routes == Routes::metrics) return is(path, {"metrics"});
  return TorchServeRoutes::has(path) && (path[0] == "models") == (routes == Routes::management);
}

void require_method(const Request& request, std::string_view right) {
  if (request.method == right || (request.method == "HEAD" && right == "GET")) return;
  throw HttpError(405, c10::str(request.method, " is not allowed here; use ", right),
                  right == "GET" ? "GET, HEAD" : right);
}

[[noreturn]] void refuse_route(const Request& request) {
  throw HttpError(404, c10::str("there is no route ", without_query(request.target).substr(0, 200),
                                "; try GET /v2/models/NAME or POST /v2/models/NAME/infer"));
}

// The body of a repository call, which may be empty.
json::object read_options(const Request& request) {
  try {
    return request.body.empty() ? json::object()
                                : parse_json(request.body.substr(0, 65536)).as_object();
  } catch (const std::exception&) {
    fail<InputError>("the body must be empty, or a JSON object of at most 64 KiB");
  }
}

std::vector<const Servable*> every_version(const serving::Catalog& catalog,
                                           const std::string* name) {
  std::vector<const Servable*> all;
  for (const auto& [own, entry] : catalog) {
    if (name != nullptr && own != *name) continue;
    for (const auto& [number, served] : entry.versions) all.push_back(served.get());
  }
  return all;
}

// Sends the response that `route` returns, or its error. It returns none if it has moved the
// exchange.
template <class F>
void answer_with(Exchange& exchange, const F& route) {
  std::optional<Response> response;
  try {
    response = route();
  } catch (const std::exception&) {
    response = error_response(std::current_exception());
  }
  if (response) exchange.answer(std::move(*response));
}

Response describe_readiness(const std::string& name, bool is_ready) {
  return {.status = is_ready ? 200 : 400,
          .body = R"({"name":)" + quote(name) + R"(,"ready":)" + (is_ready ? "true}" : "false}")};
}

}  // namespace

Handler::Handler(const ServerOptions& given)
    : options(given),
      log(given),
      budget(std::make_shared<serving::MemoryBudget>(given.max_queue_bytes)),
      scheduler(serving::plan_workers(given.workers, kSpareWorkers)),
      dispatcher(
          catalog, scheduler,
          {.log = [this](std::string_view level, std::string_view message,
                         std::string_view model) { log.write(level, message, {{"model", model}}); },
           .load = [this](const std::string& name,
                          auto next) { on_demand_.load_then(name, std::move(next)); }}),
      access_(given),
      decoders_({.workers = 2, .max_jobs = given.max_queue_requests}),
      controller_({.workers = 1, .max_jobs = 16}),
      on_demand_(options, budget, [this](Request request, Exchange exchange) {
        if (text_api_of(request))
          return text_routes_.resume(std::move(request), std::move(exchange));
        answer_with(exchange, [&] {
          return route_model(split_path(request.target), request, exchange, /*has_waited=*/true);
        });
      }) {}

void Handler::begin_shutdown() {
  draining = true;
  const auto deadline =
      serving::Clock::now() +
      std::min<std::chrono::milliseconds>(options.shutdown_timeout, std::chrono::years(1));
  scheduler.give_up_at(deadline);
  dispatcher.give_up_at(deadline);
}

void Handler::stop() {
  begin_shutdown();
  on_demand_.drain();
  decoders_.drain();
  dispatcher.stop();  // Before the scheduler, which its calls need for their later steps.
  scheduler.stop();
  controller_.drain();
  reclaimer.stop();
}

bool Handler::is_ready() const {
  const auto models = catalog.read();
  return ready && !draining && std::ranges::any_of(*models, [](const auto& entry) {
           return entry.second.is_available();
         });
}

void Handler::handle(Request request, Reply reply) {
  if (!request.header) request.header = [](std::string_view) { return std::nullopt; };
  Exchange exchange(request, std::move(reply), log);
  answer_with(exchange, [&] { return route(request, exchange); });
}

std::optional<Response> Handler::check_access(const Request& request) const {
  if (!request.header) fail<Error>("the request has no function that gives its headers; set one");
  std::optional<Response> sent;
  Exchange exchange(request, [&](Response response) { sent = std::move(response); }, log);
  std::optional<Response> response;
  try {
    response = admit(split_path(request.target), request, exchange);
  } catch (const HttpError& refusal) {
    response = error_response(refusal.status, refusal.what());
  }
  if (response) exchange.answer(std::move(*response));
  return sent;
}

std::optional<Response> Handler::admit(const Path& path, const Request& request,
                                       Exchange& exchange) const {
  exchange.allowed_origin = access_.check_site(request);
  // A browser sends no key with a preflight.
  if (!exchange.allowed_origin.empty() && request.method == "OPTIONS")
    return Response{.body = "{}"};
  if (!is_health(path) && !is(path, {"ping"}) && !path.empty()) access_.check_key(request);
  return std::nullopt;
}

std::optional<Response> Handler::route(Request& request, Exchange& exchange) {
  Path path = split_path(request.target);
  if (auto preflight = admit(path, request, exchange)) return preflight;
  if (!is_on_port(path, request.routes)) {
    throw HttpError(404, "this port does not have that route; the server's main port has them all");
  }
  if (TorchServeRoutes::has(path)) {
    const auto later = [this](Exchange own, std::function<Response()> make) {
      answer_later(std::move(own), std::move(make));
    };
    return TorchServeRoutes{
        options, *catalog.read(), dispatcher, budget, ready && !draining, access_.has_key(), later}
        .route(path, request, exchange);
  }
  if (is_health(path)) {
    require_method(request, "GET");
    if (path[2] == "live") return Response{.body = R"({"live":true})"};
    if (is_ready()) return Response{.body = R"({"live":true,"ready":true})"};
    return Response{.status = 400, .body = R"({"live":true,"ready":false})"};
  }
  if (text_api_of(request)) return text_routes_.route(request, exchange);
  const auto get = [&](const auto& describe) {
    require_method(request, "GET");
    return describe(*catalog.read());
  };
  using serving::Catalog;
  if (path.empty()) return get([](const Catalog&) { return status_page(); });
  if (is(path, {"status"})) return get(describe_status);
  if (is(path, {"v2"})) return get([](const Catalog&) { return describe_server(); });
  if (is(path, {"metrics"})) {
    Response response = get(
        [&](const Catalog& all) { return describe_metrics(all, *budget, log.dropped_lines()); });
    response.body += dispatcher.metrics.text();
    return response;
  }
  if (is(path, {"v2", "models", "stats"})) {
    return get([](const Catalog& all) { return describe_statistics(every_version(all, nullptr)); });
  }
  if (path.size() < 3 || path[0] != "v2") refuse_route(request);
  if (path[1] == "models") return route_model(std::move(path), request, exchange);
  if (is(path, {"v2", "repository", "index"})) {
    require_method(request, "POST");
    return describe_repository(*catalog.read(), read_options(request)["ready"] == true);
  }
  if (path.size() == 5 && path[1] == "repository" && path[2] == "models") {
    return route_control(path, request, exchange);
  }
  refuse_route(request);
}

std::optional<Response> Handler::route_model(Path path, Request& request, Exchange& exchange,
                                             bool has_waited) {
  const auto models = catalog.read();
  const auto found = models->find(path[2]);
  if (found == models->end()) {
    const std::string names = join(*models, [](const auto& entry) { return entry.first; });
    throw HttpError(
        404, c10::str(kUnknownModel, "there is no model '", path[2], "'; the models are: ", names));
  }
  const auto& [name, entry] = *found;
  exchange.known_parts = 3;
  if (entry.loads_on_demand && !has_waited) {
    // Probes and monitors must not load a model, or wait for it.
    const bool is_probe = path.size() > 3 && (path.back() == "ready" || path.back() == "stats");
    if (!is_probe && on_demand_.hold(name, !entry.versions.empty(), request, exchange)) {
      return std::nullopt;
    }
    if (is_probe && entry.versions.empty()) {
      require_method(request, "GET");
      if (path.back() == "stats") return describe_statistics({});
      return describe_readiness(name, entry.is_available() && !draining);
    }
  }
  if (entry.versions.empty() && (entry.is_loading || entry.is_available())) {
    // Probes of readiness expect 400.
    throw HttpError(path.back() == "ready" ? 400 : 503,
                    c10::str("model '", name, "' is still loading; try again shortly"));
  }
  if (entry.versions.empty()) {
    throw HttpError(400, c10::str(kUnknownModel, "model '", name,
                                  "' is not loaded: ", entry.problem.value_or("")));
  }
  path.erase(path.begin(), path.begin() + 3);
  std::shared_ptr<const Servable> served = entry.versions.rbegin()->second;
  const bool versioned = path.size() >= 2 && path[0] == "versions";
  if (versioned) {
    const auto version = [](const auto& item) { return item.second->version; };
    const auto chosen = std::ranges::find(entry.versions, path[1], version);
    if (chosen == entry.versions.end()) {
      throw HttpError(404, c10::str(kUnknownModel, "model '", name, "' has no version '", path[1],
                                    "'; its versions are: ", join(entry.versions, version)));
    }
    served = chosen->second;
    exchange.known_parts = 5;
    path.erase(path.begin(), path.begin() + 2);
  }
  if (is(path, {"infer"})) {
    require_method(request, "POST");
    inference_.accept(std::move(served), versioned, std::move(request), std::move(exchange));
    return std::nullopt;
  }
  if (!path.empty() && !is(path, {"ready"}) && !is(path, {"config"}) && !is(path, {"stats"}) &&
      !is(path, {"plan"})) {
    refuse_route(request);
  }
  require_method(request, "GET");
  if (path.empty()) return describe_model(entry, *served);
  if (path[0] == "config") return Response{.body = served->config};
  if (path[0] == "stats") {
    return describe_statistics(versioned ? std::vector{served.get()}
                                         : every_version(*models, &found->first));
  }
  if (path[0] == "ready") return describe_readiness(name, !draining && served->is_ready());
  answer_later(std::move(exchange), [served] { return describe_plan(*served); });
  return std::nullopt;
}

std::optional<Response> Handler::route_control(const Path& path, const Request& request,
                                               Exchange& exchange) {
  if (path[4] != "load" && path[4] != "unload") refuse_route(request);
  require_method(request, "POST");
  if (!options.control) {
    throw HttpError(
        403, "loading and unloading are turned off; start the server with --allow-model-control");
  }
  json::object given = read_options(request);
  if (const json::object* parameters = given["parameters"].if_object()) {
    for (const auto& parameter : *parameters) {
      if (parameter.key() == "unload_dependents") continue;
      fail<InputError>("a model is loaded only from the repository, so the parameter '",
                       std::string(parameter.key()), "' is refused; put the files there");
    }
  }
  answer_later(std::move(exchange), [this, name = path[3], load = path[4] == "load"] {
    options.control(name, load);
    return Response{.body = "{}"};
  });
  return std::nullopt;
}

void Handler::answer_later(Exchange exchange, std::function<Response()> make) {
  const auto own = std::make_shared<Exchange>(std::move(exchange));
  try {
    controller_.submit([own, make = std::move(make)] { answer_with(*own, make); });
  } catch (const Overloaded&) {
    own->answer(error_response(std::current_exception()));
  }
}

}  // namespace jitney::protocol
