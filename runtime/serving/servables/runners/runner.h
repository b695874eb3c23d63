// What answers a model's requests where that is not one call of one model file: an ensemble, users'
// Python, or a model whose sequences need control inputs.
#pragma once

#include "jitney/error.h"
#include "jitney/serving_options.h"
#include "runtime/serving/scheduling/job.h"
#include "runtime/serving/scheduling/statistics.h"

namespace jitney::serving {

// An error with its own HTTP status, whose message users' code may have written.
class JITNEY_API ModelError : public Error {
 public:
  ModelError(int code, const std::string& message) : Error(message), status(code) {}
  int status;
};

inline bool is_model_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return dynamic_cast<const ModelError*>(&thrown) != nullptr;
  }
}

// Where a sequence runs, in a model that keeps the state in its own processes.
struct Seat {
  size_t instance = 0;
  std::optional<size_t> slot = std::nullopt;  // Its place in every batch, if that is fixed.
  uint64_t generation = 0;                    // Which start of the instance holds the state.
};

struct Outcome {
  NamedValues outputs = {};
  std::exception_ptr error = nullptr;
  std::optional<Clock::time_point> started = std::nullopt;
  int64_t batch_rows = 0;
  std::optional<int64_t> version = std::nullopt;  // Set if a sequence chose another.
  std::string http = {};  // From a TorchServe handler: its status and headers, as JSON.
};

// One request. Its values are tensors, or text as lists that are nested to its full rank.
struct Call {
  NamedValues inputs = {};
  CallOptions options = {};
  std::vector<std::string> outputs = {};  // Empty means all.
  std::string id = {}, parameters = {};   // The parameters are a JSON object, or empty.
  bool names_version = false;
  bool adapts_ranks = false;  // Whether an input may gain or lose a leading dimension of 1.
  int depth = 0;              // How many models have called one another to make this call.
  std::shared_ptr<Seat> seat = nullptr;
  // Called once, from any thread, and perhaps before the call has been submitted. Must not throw.
  std::function<void(Outcome)> done = nullptr;
};

// Every member is thread-safe.
class Runner {
 public:
  struct Description {
    std::string name, platform;
    Signature signature;
    QueueOptions queue;
    Deployed batching;
    std::shared_ptr<Statistics> statistics;
  };

  explicit Runner(Description given) : description(std::move(given)) {}
  virtual ~Runner() = default;

  // Takes a call whose inputs fit the signature. If this throws, it has left `call.done` alone.
  virtual void submit(Call& call) = 0;
  // Called every few milliseconds. `gives_up` means that the shutdown timeout has passed.
  virtual void tick(bool /*gives_up*/) {}
  // Called once, when no call is left and none will come.
  virtual void stop() {}

  [[nodiscard]] virtual bool is_ready() const = 0;
  [[nodiscard]] virtual size_t waiting() const = 0;
  [[nodiscard]] virtual size_t open_sequences() const { return 0; }

  const Description description;
};

}  // namespace jitney::serving
