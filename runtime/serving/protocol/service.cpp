#include "jitney/service.h"

#include "runtime/common/flat_names.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/describe.h"
#include "runtime/serving/protocol/handler.h"
#include "runtime/serving/protocol/redaction.h"
#include "runtime/serving/servables/runners/assembly.h"
#include "runtime/serving/servables/successor_check.h"

namespace jitney {
namespace {

// A batch's inputs and results may take this part of the memory budget.
constexpr size_t kBatchShareDivisor = 8;

using Endpoints = std::vector<std::shared_ptr<serving::Endpoint>>;

// The version that a new one takes the place of, or else the latest. Null if there is none.
std::shared_ptr<const serving::Servable> predecessor(const serving::Catalog& catalog,
                                                     const std::string& name, int64_t version) {
  const auto entry = catalog.find(name);
  if (entry == catalog.end() || entry->second.versions.empty()) return nullptr;
  const auto& versions = entry->second.versions;
  return versions.contains(version) ? versions.at(version) : versions.rbegin()->second;
}

std::shared_ptr<serving::Sequences> sequences_of(const serving::Catalog& catalog,
                                                 const std::string& name) {
  const auto entry = catalog.find(name);
  return entry == catalog.end() ? nullptr : entry->second.sequences;
}

// Applies `change` to a model's entry, and removes the entry if nothing is left to say of it.
template <class F>
void update_entry(serving::Snapshot<serving::Catalog>& catalog, const std::string& name,
                  const F& change) {
  catalog.update([&](serving::Catalog& all) {
    serving::ModelVersions& entry = all[name];
    change(entry);
    if (!entry.versions.empty() || entry.loads_on_demand) return;
    entry.sequences = nullptr;
    if (!entry.problem && !entry.is_loading) all.erase(name);
  });
}

void check_servable(const Model& model) {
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
  serving::Blueprint blueprint;
  blueprint.model = model;
  return deploy(name, blueprint, deployment);
}

Deployed Service::deploy(const std::string& name, const serving::Blueprint& blueprint,
                         const Deployment& deployment) {
  protocol::Handler& handler = parts_->handler;
  const auto served = std::make_shared<serving::Servable>();
  served->name = name;
  served->version = std::to_string(deployment.version);
  served->sha256 = deployment.sha256;
  served->archive = blueprint.archive;
  try {
    if (name.empty() || !is_utf8(name)) fail<Error>("give it a name in UTF-8");
    const auto before = predecessor(*handler.catalog.read(), name, deployment.version);
    std::optional<std::string> warning;
    if (blueprint.model) {
      check_servable(*blueprint.model);
      serving::Endpoint::Context context{deployment.version,
                                         options().max_queue_bytes / kBatchShareDivisor};
      if (auto open = sequences_of(*handler.catalog.read(), name))
        context.sequences = std::move(open);
      if (before && before->version == served->version) context.statistics = before->statistics();
      if (before && before->endpoint) {
        warning = serving::check_successor(*before->endpoint, *blueprint.model);
      }
      served->endpoint =
          std::make_shared<serving::Endpoint>(*blueprint.model, deployment.queue, context);
      protocol::complete_config(*served, deployment.config);
    } else {
      served->config = deployment.config.value_or("{}");
      served->has_batch_axis = parse_json(served->config).at("max_batch_size") != 0;
    }
    if (!blueprint.model || blueprint.sequences) {
      serving::attach_runner(*served, blueprint, deployment.queue, before.get(),
                             handler.dispatcher);
    }
    if (warning) log("warning", *warning, name);
  } catch (const std::exception& error) {
    fail<Error>("cannot serve '", name, "': ", message_of(error));
  }
  Endpoints replaced;
  update_entry(handler.catalog, name, [&](serving::ModelVersions& entry) {
    ++entry.loads;
    if (!entry.versions.empty()) ++entry.reloads;
    if (served->endpoint) entry.sequences = served->endpoint->sequences();
    if (const auto old = std::exchange(entry.versions[deployment.version], served)) {
      if (old->endpoint) replaced.push_back(old->endpoint);
    }
    entry.is_loading = false;
  });
  handler.reclaimer.retire(std::move(replaced));
  return served->decision();
}

void Service::retire(const std::string& name, std::optional<int64_t> version) {
  Endpoints retired;
  update_entry(parts_->handler.catalog, name, [&](serving::ModelVersions& entry) {
    std::erase_if(entry.versions, [&](const auto& item) {
      if (version && item.first != version) return false;
      if (item.second->endpoint) retired.push_back(item.second->endpoint);
      return true;
    });
  });
  parts_->handler.reclaimer.retire(std::move(retired));
}

void Service::set_loading(const std::string& name) {
  update_entry(parts_->handler.catalog, name,
               [](serving::ModelVersions& entry) { entry.is_loading = true; });
}

void Service::set_on_demand(const std::string& name, bool loads_on_demand) {
  if (loads_on_demand && !options().load_on_demand) {
    fail<Error>("nothing could load '", name, "' on demand; set the option load_on_demand");
  }
  update_entry(parts_->handler.catalog, name,
               [&](serving::ModelVersions& entry) { entry.loads_on_demand = loads_on_demand; });
}

std::optional<std::chrono::duration<double>> Service::idle_time(const std::string& name) const {
  const auto models = parts_->handler.catalog.read();
  const auto entry = models->find(name);
  if (entry == models->end() || entry->second.versions.empty()) return std::nullopt;
  auto shortest = serving::Clock::duration::max();
  for (const auto& [number, served] : entry->second.versions) {
    const auto idle = served->use.idle_time();
    if (!idle || served->open_sequences() > 0) return std::nullopt;
    shortest = std::min(shortest, *idle);
  }
  return shortest;
}

void Service::set_problem(const std::string& name, std::optional<std::string> problem) {
  if (problem) problem = protocol::without_paths(*problem);
  update_entry(parts_->handler.catalog, name, [&](serving::ModelVersions& entry) {
    entry.problem = problem;
    entry.is_loading = false;
  });
  if (problem) parts_->handler.reclaimer.retire({});  // A failed load leaves freed memory behind.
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

void Service::drain() { parts_->handler.draining = true; }

bool Service::is_draining() const { return parts_->handler.draining; }

void Service::begin_shutdown() { parts_->handler.begin_shutdown(); }

const std::shared_ptr<serving::MemoryBudget>& Service::memory_budget() const {
  return parts_->handler.budget;
}

serving::Dispatcher& Service::dispatcher() const { return parts_->handler.dispatcher; }

void Service::stop() { parts_->handler.stop(); }

const ServerOptions& Service::options() const { return parts_->handler.options; }

int Service::threads_per_worker() const { return parts_->handler.scheduler.threads_per_worker(); }

}  // namespace jitney
