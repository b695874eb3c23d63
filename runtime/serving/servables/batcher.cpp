#include "jitney/batcher.h"

#include "runtime/common/values.h"
#include "runtime/serving/servables/endpoint.h"

namespace jitney {
namespace {

struct Submitted : serving::QueuedCall {
  void succeed(const Model&, c10::IValue given, bool shared) override {
    const auto own = [](const at::Tensor& tensor) { return tensor.clone(); };
    result = shared ? map_tensors(given, own) : std::move(given);
  }
  void fail(const std::exception_ptr& cause) override { error = cause; }
  void deliver() override { done(std::move(result), error); }

  Batcher::Done done;
  c10::IValue result;
  std::exception_ptr error;
};

}  // namespace

struct Batcher::Parts {
  Parts(const Model& model, const QueueOptions& options, std::optional<int> workers)
      : endpoint(std::make_shared<serving::Endpoint>(model, options, serving::Endpoint::Context())),
        scheduler(serving::plan_workers(workers)) {}

  std::shared_ptr<serving::Endpoint> endpoint;
  serving::Scheduler scheduler;
};

Batcher::Batcher(const Model& model, const QueueOptions& options, std::optional<int> workers)
    : parts_(std::make_unique<Parts>(model, options, workers)) {}

Batcher::~Batcher() = default;

void Batcher::submit(NamedValues inputs, CallOptions options, Done done) {
  auto submitted = std::make_unique<Submitted>();
  submitted->inputs = std::move(inputs);
  submitted->done = std::move(done);
  std::unique_ptr<serving::QueuedCall> call = std::move(submitted);
  try {
    parts_->endpoint->tokenize(*call);
  } catch (const InputError&) {
    call->fail(std::current_exception());
    return call->deliver();
  }
  parts_->endpoint->submit(parts_->scheduler, call, std::move(options));
  parts_->scheduler.flush();
}

std::future<NamedValues> Batcher::submit(NamedValues inputs, CallOptions options) {
  const auto promise = std::make_shared<std::promise<NamedValues>>();
  const Model& model = parts_->endpoint->model();
  submit(std::move(inputs), std::move(options),
         [promise, &model](const c10::IValue& result, const std::exception_ptr& error) {
           try {
             if (error) std::rethrow_exception(error);
             promise->set_value(model.outputs_of(result));
           } catch (...) {
             promise->set_exception(std::current_exception());
           }
         });
  return promise->get_future();
}

bool Batcher::batches() const { return parts_->endpoint->decision().batches; }

const std::string& Batcher::reason() const { return parts_->endpoint->decision().reason; }

void Batcher::close() { parts_->scheduler.stop(); }

}  // namespace jitney
