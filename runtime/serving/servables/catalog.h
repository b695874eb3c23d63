// The models that are served.
#pragma once

#include <map>

#include "runtime/serving/servables/endpoint.h"
#include "runtime/serving/servables/runners/runner.h"

namespace jitney::serving {

// Counts a servable's requests in progress, and knows when the last one ended.
class Use {
 public:
  void begin() { ++requests_; }
  void end() {
    last_ = Clock::now();
    --requests_;
  }
  [[nodiscard]] std::optional<Clock::duration> idle_time() const {
    if (requests_ > 0) return std::nullopt;
    return Clock::now() - last_.load();
  }

 private:
  std::atomic<int64_t> requests_ = 0;
  std::atomic<Clock::time_point> last_ = Clock::now();
};

struct Servable {
  [[nodiscard]] const Signature& signature() const {
    return runner ? runner->description.signature : endpoint->model().signature();
  }
  [[nodiscard]] const QueueOptions& queue() const {
    return runner ? runner->description.queue : endpoint->options();
  }
  [[nodiscard]] const Deployed& decision() const {
    return runner ? runner->description.batching : endpoint->decision();
  }
  [[nodiscard]] const std::shared_ptr<Statistics>& statistics() const {
    return runner ? runner->description.statistics : endpoint->statistics();
  }
  [[nodiscard]] bool is_ready() const { return !runner || runner->is_ready(); }
  [[nodiscard]] size_t waiting() const { return runner ? runner->waiting() : endpoint->waiting(); }
  [[nodiscard]] size_t open_sequences() const {
    return runner ? runner->open_sequences() : endpoint->sequences()->count(endpoint->version());
  }
  [[nodiscard]] int64_t weight_bytes() const {
    return endpoint ? endpoint->model().info().weight_bytes : 0;
  }

  std::string name, version, sha256;
  // Runs the model's file in this process. Null for an ensemble and for users' Python.
  std::shared_ptr<serving::Endpoint> endpoint;
  // If set, requests go here, and never straight to the endpoint.
  std::shared_ptr<Runner> runner;
  std::string archive;  // As in Blueprint.
  std::string config;   // The JSON of the config route.
  // False if Triton's config says `max_batch_size: 0`: a request is then one row, whatever its
  // shape.
  bool has_batch_axis = true;
  mutable Use use;
  mutable std::string plan;  // The JSON of the plan route, once that has been asked for.
};

struct ModelVersions {
  // Whether a request can get an answer, if only after a load.
  [[nodiscard]] bool is_available() const {
    return !versions.empty() || (loads_on_demand && !problem);
  }
  // The served version, if it comes from a TorchServe archive, and otherwise null.
  [[nodiscard]] const Servable* archive() const {
    const Servable* latest = versions.empty() ? nullptr : versions.rbegin()->second.get();
    return latest != nullptr && !latest->archive.empty() ? latest : nullptr;
  }
  // As the repository index gives it.
  [[nodiscard]] const char* state() const {
    if (!versions.empty()) return "READY";
    if (is_loading) return "LOADING";
    return is_available() ? "ON_DEMAND" : "UNAVAILABLE";
  }

  std::map<int64_t, std::shared_ptr<const Servable>> versions;
  // Of all versions. They outlast the last version only if the model loads on demand.
  std::shared_ptr<Sequences> sequences;
  std::optional<std::string> problem;  // Why the model's latest file is not served.
  bool is_loading = false, loads_on_demand = false;
  uint64_t loads = 0, reloads = 0;  // A reload is a load while a version is served.
};

using Catalog = std::map<std::string, ModelVersions, std::less<>>;

}  // namespace jitney::serving
