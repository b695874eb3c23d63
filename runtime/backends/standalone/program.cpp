#include "runtime/backends/standalone/program.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "jitney/error.h"
#include "runtime/common/fork_safe_mutex.h"
#include "runtime/common/interruption.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/runner.h"

namespace jitney::standalone {
namespace {

namespace alone = engine::standalone;

at::Tensor copy_of(const void* data, at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::from_blob(const_cast<void*>(data), sizes, at::dtype(dtype)).clone();
}

class Tensors : public alone::Destination {
 public:
  void* output(size_t, engine::DType dtype, const engine::Dims& sizes) override {
    const at::Tensor y(
        at::detail::empty_cpu({sizes.begin(), sizes.end()}, static_cast<at::ScalarType>(dtype)));
    outputs.emplace_back(y);
    return y.mutable_data_ptr();
  }
  void* next_state(int64_t bytes) override {
    if (!keeps_state && std::cmp_less_equal(bytes, sizeof no_state_)) return no_state_;
    state = at::detail::empty_cpu({bytes / int64_t{sizeof(int64_t)}}, at::kLong);
    return state.mutable_data_ptr();
  }

  bool keeps_state = false;
  std::vector<c10::IValue> outputs;
  at::Tensor state;

 private:
  int64_t no_state_[8] = {};
};

void describe_body(const alone::Body& body, std::set<std::string>& operators) {
  for (const alone::Statement& statement : body.statements) {
    if (statement.op.lowering != nullptr && !statement.name.starts_with("prim::")) {
      operators.insert(statement.name.substr(0, statement.name.find('.')));
    }
    for (const alone::Body& inner : statement.bodies) describe_body(inner, operators);
  }
}

class CompiledFile : public Program {
 public:
  explicit CompiledFile(const std::filesystem::path& path)
      : model_(std::make_shared<const alone::Model>(alone::Container::from_path(path.c_str()))) {}

  [[nodiscard]] ProgramInfo describe() const override {
    ProgramInfo info;
    info.metadata = model_->container.metadata;
    for (const alone::Port& port : model_->inputs) info.inputs.emplace_back().name = port.name;
    for (const alone::Port& port : model_->outputs) info.outputs.emplace_back().name = port.name;
    std::set<std::string> operators;
    describe_body(model_->body, operators);
    info.operators.assign(operators.begin(), operators.end());
    info.data_branch = info.metadata["data_branch"];
    for (const auto& [name, tensor] : model_->container.tensors) {
      if (!name.starts_with("check."))
        info.weight_bytes += alone::bytes_of(tensor->dtype, tensor->sizes);
    }
    info.optimizations = {model_->products == kernels::Products::float32
                              ? "compiled for the engine"
                              : "compiled for the engine, in bfloat16"};
    info.state = model_->state_names;
    info.initial_state =
        copy_of(model_->initial_state.data(), {std::ssize(model_->initial_state)}, at::kLong);
    for (const engine::ConstantPtr& x : model_->check_inputs) {
      const alone::Port& port = model_->inputs[info.example.size()];
      const at::Tensor tensor = copy_of(x->pin(), {x->sizes.begin(), x->sizes.end()},
                                        static_cast<at::ScalarType>(x->dtype));
      info.example.push_back({port.name, port.is_number ? c10::IValue(tensor.item()) : tensor});
    }
    return info;
  }

  [[nodiscard]] std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const override {
    Tensors results;
    results.keeps_state = !model_->state_names.empty();
    c10::SmallVector<alone::InputTensor, 4> given;
    for (size_t i = 0; i < model_->inputs.size(); ++i) {
      const at::Tensor x = inputs.at(i).toTensor().cpu().resolve_neg().contiguous();
      TORCH_CHECK(x.dim() <= engine::Dims::kMaxRank, "an input has over 8 dimensions");
      given.push_back({static_cast<engine::DType>(x.scalar_type()),
                       {x.sizes().begin(), x.sizes().end()},
                       x.const_data_ptr()});
      inputs[i] = x;
    }
    const void* state = results.keeps_state ? inputs.back().toTensor().const_data_ptr()
                                            : model_->initial_state.data();
    std::unique_ptr<alone::Runner> runner = take_runner();
    const auto give_back = c10::make_scope_exit([&] {
      const std::scoped_lock lock(mutex_);
      if (idle_.size() < kMaxIdleRunners) idle_.push_back(std::move(runner));
    });
    try {
      runner->run(given, state, results, cpu::torch_executor(), current_stop_token());
    } catch (const alone::Failure&) {
      throw_if_stopped();
      throw;
    }
    if (results.keeps_state) results.outputs.emplace_back(std::move(results.state));
    return std::move(results.outputs);
  }

 private:
  static constexpr size_t kMaxIdleRunners = 64;

  std::unique_ptr<alone::Runner> take_runner() const {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<alone::Runner>(model_);
    std::unique_ptr<alone::Runner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  std::shared_ptr<const alone::Model> model_;
  mutable ForkSafeMutex mutex_;
  mutable std::vector<std::unique_ptr<alone::Runner>> idle_;
};

}  // namespace

std::unique_ptr<Program> open(const std::filesystem::path& path, c10::Device device) {
  if (!device.is_cpu()) fail<LoadError>("a .jitney file runs on the CPU only; load its original");
  return std::make_unique<CompiledFile>(path);
}

bool has_operator(std::string_view name) { return alone::find_operator(name).lowering != nullptr; }

}  // namespace jitney::standalone
