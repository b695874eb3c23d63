#include <charconv>
#include <iomanip>
#include <sstream>

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/responses.h"
#include "runtime/serving/protocol/torchserve.h"
#include "runtime/serving/servables/runners/python_runner.h"

namespace jitney::protocol {
namespace {

constexpr size_t kMaxRegistration = 65536;

size_t count_in(const Query& query, const std::string& key, size_t fallback) {
  const auto found = query.find(key);
  if (found == query.end()) return fallback;
  const std::string& digits = found->second;
  size_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    fail<InputError>("the parameter ", key, " must be a whole number");
  }
  return count;
}

// Older versions are served as NAME@VERSION.
bool is_older_version(const std::string& name, const serving::Servable& served) {
  return name.ends_with("@" + text_of(parse_json(served.archive).at("modelVersion")));
}

Response list_archives(const serving::Catalog& catalog, const Query& query) {
  constexpr size_t kPageSize = 100;
  const size_t first = count_in(query, "next_page_token", 0);
  const size_t limit = std::clamp<size_t>(count_in(query, "limit", kPageSize), 1, kPageSize);
  json::array models;
  json::object page;
  size_t position = 0;
  for (const auto& [name, entry] : catalog) {
    const serving::Servable* served = entry.archive();
    if (served == nullptr || is_older_version(name, *served) || position++ < first) continue;
    if (models.size() == limit) {
      page["nextPageToken"] = std::to_string(position - 1);
      break;
    }
    models.push_back(json::object{{"modelName", name},
                                  {"modelUrl", parse_json(served->archive).at("modelUrl")}});
  }
  page["models"] = std::move(models);
  return {.body = json::serialize(page)};
}

std::string iso_time(std::chrono::system_clock::time_point time) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm parts{};
  std::ostringstream text;
  text << std::put_time(gmtime_r(&seconds, &parts), "%Y-%m-%dT%H:%M:%S.000Z");
  return text.str();
}

json::object describe_archive(const std::string& name, const serving::Servable& served) {
  json::object model = parse_json(served.archive).as_object();
  model["modelName"] = name;
  json::array workers;
  for (const auto& status :
       dynamic_cast<const serving::PythonRunner&>(*served.runner).instances().statuses()) {
    workers.push_back(json::object{{"id", std::to_string(workers.size())},
                                   {"startTime", iso_time(status.started)},
                                   {"status", status.is_ready ? "READY" : "UNLOADING"},
                                   {"memoryUsage", status.resident_bytes},
                                   {"pid", status.process},
                                   {"gpu", false},
                                   {"gpuUsage", "N/A"}});
  }
  model["workers"] = std::move(workers);
  const size_t waiting = served.waiting(), room = served.queue().max_requests;
  model["batchSize"] = served.queue().max_batch_size;
  model["jobQueueStatus"] = {{"remainingCapacity", room - std::min(room, waiting)},
                             {"pendingRequests", waiting}};
  return model;
}

Response describe_archives(const serving::Catalog& catalog, const std::string& name,
                           const std::optional<std::string>& version) {
  const bool wants_all = version == "all";
  const std::string chosen = archive_named(catalog, name, wants_all ? std::nullopt : version);
  json::array models;
  for (const auto& [own, entry] : catalog) {
    const serving::Servable* served = entry.archive();
    if (served != nullptr && (own == chosen || (wants_all && own.starts_with(name + "@")))) {
      models.push_back(describe_archive(name, *served));
    }
  }
  return {.body = json::serialize(models)};
}

Response status_reply(const std::string& status) {
  return {.body = R"({"status":)" + quote(status) + "}"};
}

}  // namespace

std::optional<Response> TorchServeRoutes::manage(const Path& path, const Request& request,
                                                 Exchange& exchange) const {
  Query query = split_query(request.target);
  if (path.size() == 4 && path[3] == "set-default") {
    throw HttpError(501, "set-default is not supported; the highest version is the default");
  }
  if (path.size() > 3) throw HttpError(404, "there is no such route; try GET /models");
  const std::optional<std::string> version =
      path.size() > 2 ? std::optional(path[2]) : std::nullopt;
  if (request.method == "GET" || request.method == "HEAD") {
    if (query["customized"] == "true") throw HttpError(501, "customized=true is not supported");
    return path.size() == 1 ? list_archives(catalog, query)
                            : describe_archives(catalog, path[1], version);
  }
  const bool deletes = request.method == "DELETE";
  if (path.size() == 1 ? request.method != "POST" : !deletes && request.method != "PUT") {
    throw HttpError(405, c10::str(request.method, " is not allowed here"),
                    path.size() == 1 ? "GET, HEAD, POST" : "GET, HEAD, PUT, DELETE");
  }
  if (!options.control || !options.register_archive) {
    throw HttpError(403,
                    "registering, scaling and deleting are turned off; start the server with "
                    "--allow-model-control");
  }
  const std::string name = path.size() > 1 ? archive_named(catalog, path[1], version) : "";
  if (request.body.starts_with('{') && request.body.size() <= kMaxRegistration) {
    boost::system::error_code error;
    const json::value body = json::parse(request.body, error);
    if (error) fail<InputError>("the body is not valid JSON");
    for (const auto& field : body.as_object()) {
      query[field.key()] =
          field.value().is_string() ? text_of(field.value()) : json::serialize(field.value());
    }
  }
  later(std::move(exchange), [&options = options, name, query, deletes] {
    try {
      if (!deletes) return status_reply(options.register_archive(name, query));
      options.control(name, false);
      return status_reply("Model \"" + name + "\" unregistered");
    } catch (const std::exception&) {
      return torchserve_error(std::current_exception());
    }
  });
  return std::nullopt;
}

}  // namespace jitney::protocol
