// The Open Inference Protocol as a function from a request to a response, with no networking.
#pragma once

#include <string_view>

#include "jitney/model.h"
#include "jitney/request.h"
#include "jitney/serving_options.h"

namespace jitney {

namespace serving {
struct Blueprint;
class Dispatcher;
class MemoryBudget;
}  // namespace serving

// Holds models by name and version, and the workers that they share. Every member is thread-safe.
class JITNEY_API Service {
 public:
  // Throws Error.
  explicit Service(const ServerOptions& options = {});
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  // Warms the model up, and then serves it in place of any model with that name and version.
  // Requests and sequences in progress finish on the old model. If this throws Error, nothing has
  // changed. It does so for a model that answers only NaN where the one before it did not.
  Deployed deploy(const std::string& name, const Model& model, const Deployment& deployment = {});
  // The same for what the Python package makes of an ensemble, users' Python, or a config with
  // control inputs. Unless the blueprint has a model file, the deployment needs a whole config.
  Deployed deploy(const std::string& name, const serving::Blueprint& blueprint,
                  const Deployment& deployment);
  // Stops serving one version of a model or, by default, all its versions.
  void retire(const std::string& name, std::optional<int64_t> version = std::nullopt);
  // Lists a model as loading, until it is deployed or has its problem set.
  void set_loading(const std::string& name);
  // While such a model has no version, a request for it waits for ServerOptions::load_on_demand.
  void set_on_demand(const std::string& name, bool loads_on_demand);
  // For how long a served model has had no request. Nothing while it has one, or an open sequence.
  [[nodiscard]] std::optional<std::chrono::duration<double>> idle_time(
      const std::string& name) const;
  // Records why a model's file is not served, for the repository index. Clients read the text, so
  // absolute paths in it are cut down to their last component. Pass std::nullopt to clear it.
  void set_problem(const std::string& name, std::optional<std::string> problem);

  void handle(Request request, Reply reply) const;
  void flush() const;
  // For a gateway that forwards requests to other services. Returns the response to a CORS
  // preflight, or to a request that is refused for its Origin, Host or API key. Returns
  // std::nullopt if the request may be forwarded.
  [[nodiscard]] std::optional<Response> check_access(const Request& request) const;

  // Writes a line to the log, in the configured format.
  void log(std::string_view level, std::string_view message, std::string_view model = {}) const;

  // The server reports that it is ready if this is true, it has a model, and it is not draining.
  void set_ready(bool ready);
  // Turns readiness off for good, and has each connection close after its next reply.
  void drain();
  [[nodiscard]] bool is_draining() const;
  // Drains, and starts the shutdown timeout. New requests are still accepted.
  void begin_shutdown();
  // Begins the shutdown, refuses new requests, and returns when the accepted ones have been
  // answered.
  void stop();

  [[nodiscard]] const ServerOptions& options() const;
  // For a front end, which counts the bodies that it is still reading.
  [[nodiscard]] const std::shared_ptr<serving::MemoryBudget>& memory_budget() const;
  // For the processes of users' Python, which log and call other models through it.
  [[nodiscard]] serving::Dispatcher& dispatcher() const;
  // The threads that each worker gets while all workers are busy.
  [[nodiscard]] int threads_per_worker() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
