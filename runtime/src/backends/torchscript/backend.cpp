#include "backends/torchscript/backend.h"

#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <algorithm>
#include <sstream>

#include "backends/torchscript/data_flow.h"
#include "backends/torchscript/effects.h"
#include "backends/torchscript/graphs.h"
#include "backends/torchscript/guards.h"
#include "backends/torchscript/optimizer.h"
#include "backends/torchscript/state.h"
#include "dense/packing.h"
#include "text.h"
#include "values.h"
#include "verify/comparison.h"

namespace jitney::torchscript {
namespace {

// The name that follows `marker` in a message of torch's, or nothing.
std::string name_after(const std::string& message, const std::string& marker) {
  const size_t at = message.find(marker);
  if (at == std::string::npos) return "";
  const size_t begin = at + marker.size();
  std::string name = message.substr(begin, message.find_first_of(" '\n", begin) - begin);
  if (name.ends_with('.')) name.pop_back();
  return name;
}

torch::jit::Module read_module(const Archive& archive, c10::Device device) {
  try {
    return torch::jit::load(archive.file(), device);
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    const std::string op = name_after(message, "Unknown builtin op: ");
    const std::string type = name_after(message, "__torch__.torch.classes.");
    if (op.starts_with("aten::") || op.starts_with("prim::") || op.starts_with("jitney::")) {
      fail<LoadError>("it uses the operator ", op, ", which jitney " JITNEY_VERSION " on torch ",
                      TORCH_VERSION " does not have; install the version that saved it");
    }
    if (!op.empty() || !type.empty()) {
      fail<LoadError>("it uses the ", op.empty() ? "class " + type : "operator " + op,
                      ", which is not registered; pass the library that defines it with "
                      "--op-library FILE.so (op_libraries in Python and C++)");
    }
    const size_t begin = std::min(message.find_first_not_of('\n'), message.size());
    fail<LoadError>("torch " TORCH_VERSION " cannot read it (",
                    message.substr(begin, message.find('\n', begin) - begin),
                    "); save it again with this version of torch");
  }
}

// The interpreter wraps a failure in two tracebacks, whose source lines are indented.
std::string cause_of(const std::exception& error) {
  std::string message = message_of(error);
  const size_t mark = message.rfind("<--- HERE");
  if (mark == std::string::npos) return message;
  std::istringstream lines(message.substr(mark));
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos || line.find_first_of(" (") != colon + 1) continue;
    std::string cause = line.substr(line.starts_with("RuntimeError") ? colon + 2 : 0);
    while (std::getline(lines, line) && !line.empty()) cause += " " + line;
    return cause;
  }
  return message;
}

class TorchScriptBackend : public Backend {
 public:
  TorchScriptBackend(const torch::jit::Module& module, c10::Device device, bool optimize,
                     std::map<std::string, StoredMethod> stored)
      : module_(module), device_(device), optimize_(optimize), stored_(std::move(stored)) {
    module_.eval();
    follow_device(module_, device);
    std::vector<torch::jit::Function*> functions;
    for (const torch::jit::Method& method : module_.get_methods()) {
      if (!method.name().starts_with("__")) functions.push_back(&method.function());
    }
    if (functions.empty()) {
      fail<LoadError>("the module has no method to call; give it forward() and save it again");
    }

    EvalGraphs graphs;
    const Effects effects = find_effects(module_, functions, graphs);
    written_ = effects.written;
    info_.format = "torchscript";
    info_.operators = graphs.operators();
    info_.warnings = graphs.training_warnings();
    info_.state = attribute_paths(module_, written_);
    info_.weight_bytes = weight_bytes(module_, graphs.constants());
    for (size_t i = 0; i < functions.size(); ++i) {
      const c10::FunctionSchema& schema = functions[i]->getSchema();
      methods_.push_back(
          {functions[i],
           schema.cloneWithArguments({schema.arguments().begin() + 1, schema.arguments().end()}),
           effects.methods[i]});
      info_.methods.push_back(functions[i]->name());
      if (info_.data_branch.empty()) info_.data_branch = find_data_branch(graphs.of(*functions[i]));
    }
    edit_nodes(module_, guard_unchecked_operator);
    if (!optimize) return;
    try {
      adopt(torchscript::optimize(module_, functions, written_, graphs));
    } catch (const std::exception& error) {
      const std::string cause = message_of(error);
      info_.optimizations = {"none, since " + cause.substr(0, cause.find('\n'))};
    }
  }

  [[nodiscard]] const ModelInfo& info() const override { return info_; }
  [[nodiscard]] const c10::FunctionSchema& schema(size_t method) const override {
    return methods_[method].schema;
  }
  [[nodiscard]] StoredMethod declared(size_t method) const override {
    const auto found = stored_.find(info_.methods[method]);
    return found != stored_.end() ? found->second
                                  : StoredMethod{derive_signature(schema(method)), {}};
  }
  [[nodiscard]] NamedValues name_outputs(const c10::IValue& result) const override {
    return flatten_result(result);
  }
  [[nodiscard]] std::unique_ptr<Instance> instantiate() const override {
    return std::make_unique<ModuleInstance>(*this);
  }

 private:
  struct Method {
    torch::jit::Function* function;
    c10::FunctionSchema schema;
    MethodEffects effects;
  };

  class ModuleInstance : public Instance {
   public:
    explicit ModuleInstance(const TorchScriptBackend& backend)
        : backend_(backend), self_(copy_state(backend.module_, backend.written_)) {}

    c10::IValue call(size_t index, std::vector<c10::IValue> arguments) override {
      return backend_.run(backend_.methods_[index], self_, std::move(arguments),
                          backend_.optimize_);
    }

   private:
    const TorchScriptBackend& backend_;
    c10::IValue self_;
  };

  [[nodiscard]] c10::IValue run(const Method& method, const c10::IValue& self,
                                std::vector<c10::IValue> stack, bool optimize) const {
    const c10::AutoGradMode no_grad(false);
    const torch::jit::GraphOptimizerEnabledGuard optimizer(optimize &&
                                                           torch::jit::getGraphExecutorOptimize());
    const MethodEffects& effects = method.effects;
    try {
      for (c10::IValue& argument : stack) {
        const bool copy = effects.needs_own_inputs;
        if (!copy && argument.isTensor() && argument.toTensor().device() == device_) continue;
        argument = map_tensors(argument, [&](const at::Tensor& tensor) {
          return tensor.to(device_, tensor.scalar_type(), /*non_blocking=*/false, copy);
        });
      }
      stack.insert(stack.begin(), self);
      method.function->run(stack);
    } catch (const std::exception& error) {
      throw std::runtime_error(cause_of(error));
    }
    if (!effects.may_return_own_memory && !effects.any_strides) return std::move(stack.front());
    return map_tensors(stack.front(), [&](const at::Tensor& tensor) {
      const bool reorder = effects.any_strides && tensor.layout() == at::kStrided;
      const at::Tensor own = effects.may_return_own_memory ? tensor.clone() : tensor;
      return reorder && !own.is_nested() ? dense::laid_out(own, at::MemoryFormat::Contiguous) : own;
    });
  }

  // Whether the two were compared. Throws if they differ.
  [[nodiscard]] bool compare(const Method& faster, size_t index) const {
    const NamedValues example = declared(index).example;
    if (example.empty()) return false;
    const auto answer = [&](const Method& method, const c10::IValue& self, bool optimize) {
      return flatten_result(
          run(method, self, assemble_arguments(method.schema, example), optimize));
    };
    const c10::IValue states[] = {copy_state(module_, written_), copy_state(module_, written_)};
    for (int call = 0; call < (written_.empty() ? 1 : 3); ++call) {
      NamedValues expected;
      try {
        expected = answer(methods_[index], states[0], false);
      } catch (const std::exception&) {
        return call > 0;
      }
      if (const auto problem = verify::difference(answer(faster, states[1], true), expected)) {
        fail<Error>("they would change the answer to the example: ", *problem);
      }
    }
    return true;
  }

  // If this throws, nothing has changed.
  void adopt(Optimized optimized) {
    if (optimized.steps.empty()) return;
    std::vector<Method> faster = methods_;
    bool checked = false;
    for (size_t i = 0; i < faster.size(); ++i) {
      faster[i].function = optimized.functions[i].get();
      faster[i].effects = optimized.effects[i];
      if (optimized.can_be_tried && compare(faster[i], i)) checked = true;
    }
    methods_ = std::move(faster);
    optimized_ = std::move(optimized);
    info_.optimizations = optimized_.steps;
    info_.optimizations.emplace_back(checked ? "checked against the original on the example"
                                     : optimized_.can_be_tried
                                         ? "not checked, for want of an example that runs"
                                         : "not checked, since a call is random or prints");
    release_originals(module_, optimized_, written_);
  }

  torch::jit::Module module_;  // Keeps the saved state: only copies run.
  c10::Device device_;
  bool optimize_;
  std::map<std::string, StoredMethod> stored_;
  Attributes written_;
  std::vector<Method> methods_;
  Optimized optimized_;
  ModelInfo info_;
};

}  // namespace

std::unique_ptr<Backend> load(const Archive& archive, c10::Device device, bool optimize) {
  auto stored =
      read_metadata([&](const std::string& name) { return archive.record("extra/" + name); });
  return std::make_unique<TorchScriptBackend>(read_module(archive, device), device, optimize,
                                              std::move(stored));
}

}  // namespace jitney::torchscript
