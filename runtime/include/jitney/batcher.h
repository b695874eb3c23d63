#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "jitney/model.h"

namespace jitney {

enum class Batching : uint8_t {
  automatic,  // Where a check finds that no answer depends on its neighbours.
  always,     // The caller vouches for that.
  never,
};

// How one model's requests wait and run.
struct QueueOptions {
  Batching batching = Batching::automatic;
  // In rows. A request is never split: one with more runs by itself.
  int64_t max_batch_size = 64;
  // Waiting requests past this are refused.
  size_t max_requests = 1024;
  // How long a request may wait, unless it says otherwise.
  std::chrono::microseconds timeout = std::chrono::seconds(60);
  // For a stateful model.
  size_t max_sequences = 1024;
  std::chrono::microseconds sequence_idle = std::chrono::seconds(60);
};

struct CallOptions {
  std::optional<std::chrono::microseconds> timeout = std::nullopt;
  // 1 goes first. Requests without one go last.
  std::optional<uint64_t> priority = std::nullopt;
  // Requests of one sequence share a state, and run in order. Others start from the saved state.
  std::optional<std::string> sequence = std::nullopt;
  bool sequence_start = false, sequence_end = false;
  // Asked from any thread while the request waits. If it says so, the request is dropped.
  std::function<bool()> abandoned = nullptr;
};

// Runs requests to one model on threads of its own. It never waits for a batch to fill: an idle
// worker takes all that are waiting and fit together. Every member is thread-safe.
class JITNEY_API Batcher {
 public:
  // The method's own result, or why there is none. Called once, on a worker. Must not throw.
  using Done = std::function<void(c10::IValue result, std::exception_ptr error)>;

  // Warms the model up. `workers` share the thread budget equally. Throws Error.
  explicit Batcher(const Model& model, const QueueOptions& options = {},
                   std::optional<int> workers = std::nullopt);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  // As Model::infer. The inputs must stay unchanged until the answer comes. Both forms throw
  // Overloaded if the queue is full, and InputError for a sequence that has not begun.
  std::future<NamedValues> submit(NamedValues inputs, CallOptions options = {});
  void submit(NamedValues inputs, CallOptions options, Done done);

  [[nodiscard]] bool batches() const;
  // Why it batches, or why not.
  [[nodiscard]] const std::string& reason() const;

  // Refuses new requests, and returns when the others are answered.
  void close();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
