// The Open Inference Protocol as a function from a request to a response, with no networking.
#pragma once

#include <string_view>

#include "jitney/model.h"
#include "jitney/request.h"
#include "jitney/serving_options.h"

namespace jitney {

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
  // changed.
  Deployed deploy(const std::string& name, const Model& model, const Deployment& deployment = {});
  // Stops serving one version of a model or, by default, all its versions.
  void retire(const std::string& name, std::optional<int64_t> version = std::nullopt);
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

  // Sets what the readiness routes report. Inference is not affected.
  void set_ready(bool ready);
  // Turns readiness off, refuses new requests, and returns when the accepted ones have been
  // answered.
  void stop();

  [[nodiscard]] const ServerOptions& options() const;
  // The threads that each worker gets while all workers are busy.
  [[nodiscard]] int threads_per_worker() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
