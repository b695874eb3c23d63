#include "jitney/service.h"

#include "runtime/common/flat_names.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/handler.h"
#include "runtime/serving/protocol/redaction.h"

namespace jitney {
namespace {

void check_servable(const std::string& name, const Model& model) {
  if (name.empty() || !is_utf8(name)) fail<Error>("give it a name in UTF-8");
  const auto check = [&](const c10::Argument& value, const std::string& subject) {
    const c10::TypePtr type = find_unflattenable(value.type());
    if (!type || value.default_value()) return;
    fail<Error>(subject, " holds a ", type->annotation_str(),
                ", which the protocol cannot carry; use tensors, numbers and strings, or tuples, "
                "lists and dicts of them");
  };
  for (const c10::Argument& argument : model.schema().arguments()) {
    check(argument, "its input '" + argument.name() + "'");
  }
  check(model.schema().returns().at(0), "its result");
}

}  // namespace

struct Service::Parts {
  explicit Parts(const ServerOptions& options) : handler(options) {}
  protocol::Handler handler;
};

Service::Service(const ServerOptions& options) : parts_(std::make_unique<Parts>(options)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only without memory, and the threads cannot go on.
Service::~Service() { stop(); }

Deployed Service::deploy(const std::string& name, const Model& model,
                         const Deployment& deployment) {
  auto& catalog = parts_->handler.catalog;
  auto sequences = std::make_shared<serving::Sequences>();
  auto statistics = std::make_shared<serving::Statistics>();
  if (const auto now = catalog.read(); now->contains(name)) {
    for (const auto& [version, served] : now->at(name).versions) {
      sequences = served->endpoint->sequences();
      if (version == deployment.version) statistics = served->endpoint->statistics();
    }
  }
  const auto served = std::make_shared<serving::Servable>();
  try {
    check_servable(name, model);
    if (deployment.config) parse_json(*deployment.config);
    served->endpoint =
        std::make_shared<serving::Endpoint>(model, deployment.queue, sequences, statistics);
  } catch (const std::exception& error) {
    fail<Error>("cannot serve '", name, "': ", message_of(error));
  }
  served->name = name;
  served->version = std::to_string(deployment.version);
  served->config = deployment.config;
  served->reply_head =
      R"({"model_name":)" + quote(name) + R"(,"model_version":")" + served->version + '"';
  catalog.update([&](serving::Catalog& all) { all[name].versions[deployment.version] = served; });
  return served->endpoint->decision();
}

void Service::retire(const std::string& name, std::optional<int64_t> version) {
  parts_->handler.catalog.update([&](serving::Catalog& all) {
    serving::ModelVersions& entry = all[name];
    std::erase_if(entry.versions,
                  [&](const auto& item) { return !version || item.first == version; });
    if (entry.versions.empty() && !entry.problem) all.erase(name);
  });
}

void Service::set_problem(const std::string& name, std::optional<std::string> problem) {
  if (problem) problem = protocol::without_paths(*problem);
  parts_->handler.catalog.update([&](serving::Catalog& all) {
    all[name].problem = problem;
    if (all[name].versions.empty() && !problem) all.erase(name);
  });
}

void Service::handle(Request request, Reply reply) const {
  parts_->handler.handle(std::move(request), std::move(reply));
}

void Service::flush() const { parts_->handler.scheduler.flush(); }

std::optional<Response> Service::check_access(const Request& request) const {
  return parts_->handler.check_access(request);
}

void Service::log(std::string_view level, std::string_view message, std::string_view model) const {
  parts_->handler.log.write(level, message, {{"model", model}});
}

void Service::set_ready(bool ready) { parts_->handler.ready = ready; }

void Service::stop() { parts_->handler.stop(); }

const ServerOptions& Service::options() const { return parts_->handler.options; }

int Service::threads_per_worker() const { return parts_->handler.scheduler.threads_per_worker(); }

}  // namespace jitney
