#include "runtime/engine/standalone/stream.h"

#include <cmath>

#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/known.h"

namespace jitney::engine::standalone {
namespace {

constexpr int kMaxThreads = 1024;

class CallerMemory : public Destination {
 public:
  CallerMemory(Stream::Allocate allocate, void* context, std::vector<int64_t>& state)
      : allocate_(allocate), context_(context), state_(state) {}

  void* output(size_t index, DType dtype, const Dims& sizes) override {
    return allocate_(context_, index, dtype, sizes);
  }
  void* next_state(int64_t bytes) override {
    state_.resize(bytes / sizeof(int64_t));
    return state_.data();
  }

 private:
  Stream::Allocate allocate_;
  void* context_;
  std::vector<int64_t>& state_;
};

using OwnedTensors = std::vector<std::unique_ptr<OwnedTensor>>;

void* allocate_owned(void* tensors, size_t, DType dtype, const Dims& sizes) {
  return static_cast<OwnedTensors*>(tensors)
      ->emplace_back(std::make_unique<OwnedTensor>(dtype, sizes))
      ->data();
}

bool is_close(const Constant& actual, const Constant& expected, double tolerance) {
  if (actual.dtype != expected.dtype || actual.sizes != expected.sizes) return false;
  const auto at = [](const Constant& x, int64_t i) {
    return real_of(read_element(x.dtype, x.pin(), i));
  };
  double largest = 0;
  for (int64_t i = 0; i < expected.sizes.product(); ++i) {
    if (std::isfinite(at(expected, i))) largest = std::max(largest, std::abs(at(expected, i)));
  }
  for (int64_t i = 0; i < expected.sizes.product(); ++i) {
    const double a = at(actual, i);
    const double b = at(expected, i);
    if (a != b && !(std::isnan(a) && std::isnan(b)) && !(std::abs(a - b) <= tolerance * largest)) {
      return false;
    }
  }
  return true;
}

}  // namespace

Stream::Stream(const std::shared_ptr<const Model>& loaded, int threads)
    : model(loaded), runner(loaded), pool_(threads), state_(loaded->initial_state) {
  runner.keep_largest_arena();
  if (threads < 1 || threads > kMaxThreads) {
    throw Failure(JITNEY_BAD_ARGUMENT, "threads is " + std::to_string(threads) + "; use 1 to 1024");
  }
}

bool Stream::run(std::span<const InputTensor> inputs, Allocate allocate, void* context) {
  const cpu::Executor executor = pool_.executor();
  const int64_t traces = runner.traces();
  CallerMemory memory(allocate, context, next_state_);
  if (!runner.run(inputs, state_.data(), memory, executor)) return false;
  state_.swap(next_state_);
  if (traces != runner.traces() || next_state_.capacity() < state_.size()) {
    look_ahead(inputs, executor);
  }
  return true;
}

// A first call often gives the state its sizes, and the second call would then need a plan too.
void Stream::look_ahead(std::span<const InputTensor> inputs, const cpu::Executor& executor) {
  if (model->state_names.empty() || std::ranges::equal(StateLayout::words_in(state_.data()),
                                                       StateLayout::words_in(next_state_.data()))) {
    return;
  }
  OwnedTensors discarded;
  CallerMemory memory(allocate_owned, &discarded, next_state_);
  try {
    runner.run(inputs, state_.data(), memory, executor);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that call reports it.
  }
}

void check_stored_answer(const std::shared_ptr<const Model>& model) {
  if (model->check_outputs.size() != model->outputs.size()) {
    throw Failure(JITNEY_REFUSED,
                  "the file stores no check, since its model takes no generated input");
  }
  std::vector<InputTensor> inputs;
  for (const ConstantPtr& x : model->check_inputs) inputs.push_back({x->dtype, x->sizes, x->pin()});
  OwnedTensors outputs;
  Stream(model, 1).run(inputs, allocate_owned, &outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (is_close(*outputs[i], *model->check_outputs[i], model->check_tolerance)) continue;
    throw Failure(JITNEY_WRONG_ANSWER, "on this machine, output '" + model->outputs[i].name +
                                           "' differs from torch's; try JITNEY_CPU=generic, and "
                                           "report this");
  }
}

}  // namespace jitney::engine::standalone
