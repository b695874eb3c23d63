#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "jitney/model.h"
#include "jitney/serving_options.h"

namespace jitney {

// Runs requests to one model on its own worker threads. A worker never waits for a batch to fill:
// when idle, it takes all the waiting requests that can share a batch. Every member is thread-safe.
class JITNEY_API Batcher {
 public:
  // Receives the method's result, or the error. Called once, on a worker or, for text that
  // cannot be tokenized, within submit(). Must not throw.
  using Done = std::function<void(c10::IValue result, std::exception_ptr error)>;

  // Warms the model up. The `workers` share the thread budget equally. Throws Error.
  explicit Batcher(const Model& model, const QueueOptions& options = {},
                   std::optional<int> workers = std::nullopt);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  // Queues a call of Model::infer. The inputs must stay unchanged until the result arrives. Both
  // forms throw Overloaded if the queue is full, and InputError for a sequence that has not begun.
  std::future<NamedValues> submit(NamedValues inputs, CallOptions options = {});
  void submit(NamedValues inputs, CallOptions options, Done done);

  [[nodiscard]] bool batches() const;
  // Why requests are merged into batches, or why they are not.
  [[nodiscard]] const std::string& reason() const;

  // Refuses new requests, and returns when the accepted ones have been answered.
  void close();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
