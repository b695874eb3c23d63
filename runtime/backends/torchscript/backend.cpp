#include "runtime/backends/torchscript/backend.h"

#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>

#include "runtime/backends/torchscript/analysis.h"
#include "runtime/backends/torchscript/errors.h"
#include "runtime/backends/torchscript/guards.h"
#include "runtime/backends/torchscript/rewrites.h"
#include "runtime/common/flat_names.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/verify/trial.h"

namespace jitney::torchscript {
namespace {

using Arguments = std::vector<c10::IValue>;

class TorchScriptBackend : public Backend {
 public:
  TorchScriptBackend(const torch::jit::Module& module, c10::Device device,
                     const LoadOptions& options, std::map<std::string, StoredMethod> stored,
                     std::optional<StoredText> text)
      : module_(module), stored_(std::move(stored)), text_(std::move(text)) {
    module_.eval();
    const auto follow = [&](torch::jit::Node* node) { follow_device(node, device); };
    edit_nodes(module_, follow);
    const std::vector<MethodGraph> methods = find_methods(module_, options.method);
    // Again, since inlining reveals the devices that were passed as optional arguments.
    for (const MethodGraph& method : methods)
      std::ranges::for_each(nodes_of(*method.graph), follow);
    ModuleAnalysis analysis = analyze(module_, methods);
    written_ = analysis.effects.written;
    exposed_ = analysis.effects.exposed;
    state_ = written_;
    state_.insert(exposed_.begin(), exposed_.end());
    for (size_t i = 0; i < methods.size(); ++i) {
      schemas_.push_back(methods[i].schema);
      const std::shared_ptr<torch::jit::Graph>& graph = methods[i].graph;
      std::ranges::for_each(nodes_of(*graph), add_guards);
      originals_.emplace_back(graph, Callable::interpreter(schemas_[i].name(), graph),
                              analysis.effects.methods[i], device);
      if (!exposed_.empty()) unwatched_.insert(i);
    }
    separates_streams_ = !state_.empty();
    amend_info([&](ModelInfo& info) { info = describe_module(module_, methods, analysis); });
    // Forks and interfaces call these functions, and not the inlined copies.
    edit_nodes(module_, [](torch::jit::Node* node) {
      add_checkpoint(node);
      add_guards(node);
    });

    std::vector<std::optional<Arguments>> examples(methods.size());
    for (size_t i = 0; i < methods.size(); ++i) examples[i] = example_arguments(i);
    if (!exposed_.empty()) watch_examples(examples);
    if (options.optimize) rewrite(analysis, examples, options.precision);
    if (options.precision == Precision::bfloat16 && !(rewrites_ && rewrites_->uses_bfloat16())) {
      amend_info([&](ModelInfo& info) {
        info.warnings.push_back(
            c10::str("it runs as saved and not in bfloat16, since ",
                     !has_bfloat16()     ? "this CPU lacks AVX-512 BF16"
                     : !options.optimize ? "optimize is off"
                     : rewrites_ || info.optimizations.empty()
                         ? "it has no float layer that the engine runs"
                         : "its optimizations are " + info.optimizations.front()));
      });
    }
  }

  [[nodiscard]] const c10::FunctionSchema& schema(size_t method) const override {
    return schemas_[method];
  }
  [[nodiscard]] StoredMethod declared(size_t method) const override {
    const auto found = stored_.find(schemas_[method].name());
    return found != stored_.end() ? found->second
                                  : StoredMethod{derive_signature(schema(method)), {}};
  }
  [[nodiscard]] const StoredText* stored_text() const override { return text_ ? &*text_ : nullptr; }
  [[nodiscard]] NamedValues name_outputs(const c10::IValue& result) const override {
    return flatten_result(result);
  }
  [[nodiscard]] bool separates_streams() const override { return separates_streams_; }
  [[nodiscard]] NamedValues parameters() const override {
    if (rewrites_) return {};  // The engine frees those that it has packed.
    NamedValues all;
    for (const auto& named : module_.named_parameters()) all.push_back({named.name, named.value});
    return all;
  }
  [[nodiscard]] std::unique_ptr<Instance> instantiate() const override {
    return std::make_unique<ModuleInstance>(*this, module_);
  }
  [[nodiscard]] std::unique_ptr<Instance> instantiate_perturbed() const override {
    std::optional<torch::jit::Module> perturbed;
    with_original_weights([&] { perturbed = with_perturbed_parameters(module_); });
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the line above has set it.
    return std::make_unique<ModuleInstance>(*this, *perturbed, /*is_perturbed=*/true);
  }

 private:
  class ModuleInstance : public Instance {
   public:
    ModuleInstance(const TorchScriptBackend& backend, const torch::jit::Module& start,
                   bool is_perturbed = false)
        : backend_(backend),
          self_(copy_state(start, backend.state_)),
          is_perturbed_(is_perturbed) {}

    c10::IValue call(size_t method, Arguments arguments) override {
      if (is_perturbed_) {  // The rewritten graph holds the saved weights as constants.
        c10::IValue result;
        backend_.with_original_weights(
            [&] { result = backend_.originals_[method].run(self_, std::move(arguments)); });
        return result;
      }
      c10::IValue result = backend_.rewrites_
                               ? backend_.rewrites_->call(method, self_, std::move(arguments))
                               : backend_.originals_[method].run(self_, std::move(arguments));
      if (!backend_.exposed_.empty()) backend_.watch(method, self_.toModule());
      return result;
    }

    [[nodiscard]] std::unique_ptr<Instance> clone() const override {
      return std::make_unique<ModuleInstance>(backend_, self_.toModule(), is_perturbed_);
    }

    [[nodiscard]] std::vector<c10::IValue> state() override {
      if (slots_.empty()) slots_ = slots_of(self_.toModule(), backend_.state_);
      std::vector<c10::IValue> values;
      values.reserve(slots_.size());
      for (const auto& [owner, index] : slots_) values.push_back(owner->getSlot(index));
      return values;
    }

    // Model calls state() first.
    void set_state(const std::vector<c10::IValue>& values) override {
      for (size_t i = 0; i < slots_.size(); ++i)
        slots_[i].first->setSlot(slots_[i].second, values[i]);
    }

   private:
    const TorchScriptBackend& backend_;
    c10::IValue self_;
    bool is_perturbed_;
    std::vector<Slot> slots_;
  };

  void with_original_weights(const std::function<void()>& work) const {
    rewrites_ ? rewrites_->with_original_weights(work) : work();
  }

  [[nodiscard]] std::optional<Arguments> example_arguments(size_t method) const {
    NamedValues example = declared(method).example;
    try {
      if (!example.empty()) return assemble_arguments(schema(method), std::move(example));
    } catch (const InputError&) {
      return std::nullopt;  // The error is reported when someone runs the example.
    }
    return std::nullopt;
  }

  // A custom operator may write to a buffer although its schema does not say so. Streams therefore
  // copy every buffer that one receives, and a buffer counts as state once a method's first call
  // has changed it.
  void watch(size_t method, const torch::jit::Module& after) const {
    if (!separates_streams_) return;
    const std::scoped_lock lock(watching_);
    if (unwatched_.erase(method) == 0) return;
    written_.merge(changed_attributes(module_, after, exposed_));
    amend_info([&](ModelInfo& info) { info.state = attribute_paths(module_, written_); });
    separates_streams_ = !written_.empty() || !unwatched_.empty();
  }

  void watch_examples(const std::vector<std::optional<Arguments>>& examples) const {
    const verify::Trial trial;
    for (size_t i = 0; i < examples.size(); ++i) {
      try {
        if (examples[i]) ModuleInstance(*this, module_).call(i, *examples[i]);
      } catch (const std::runtime_error&) {
        continue;  // The first call that succeeds is watched instead.
      }
    }
  }

  void rewrite(ModuleAnalysis& analysis, const std::vector<std::optional<Arguments>>& examples,
               Precision precision) {
    const auto report = [this](std::vector<std::string> lines, std::optional<double> error = {}) {
      amend_info([&](ModelInfo& info) {
        info.optimizations = std::move(lines);
        info.precision_error = error;
      });
    };
    if (std::ranges::any_of(analysis.effects.methods, &MethodEffects::computes_gradients)) {
      return report({"none, since it computes gradients, which the engine does not"});
    }
    Optimized optimized;
    try {
      optimized = optimize(module_, analysis.graphs, state_, analysis.eval_graphs,
                           originals_.front().device(), precision);
    } catch (const std::exception& error) {
      const std::string cause = message_of(error);
      return report({"none, since " + cause.substr(0, cause.find('\n'))});
    }
    if (optimized.steps.empty()) return;
    rewrites_ = std::make_unique<Rewrites>(std::move(optimized), originals_, state_, report);
    if (!rewrites_->check_examples(module_, examples)) rewrites_.reset();
  }

  torch::jit::Module module_;  // Keeps the saved state: only copies run.
  std::map<std::string, StoredMethod> stored_;
  std::optional<StoredText> text_;
  std::vector<c10::FunctionSchema> schemas_;
  std::vector<Callable> originals_;
  Attributes exposed_;
  Attributes state_;  // What each instance copies: the written attributes and the exposed ones.
  std::unique_ptr<Rewrites> rewrites_;

  mutable std::mutex watching_;  // Guards the next two.
  mutable Attributes written_;
  mutable std::set<size_t> unwatched_;
  mutable std::atomic<bool> separates_streams_;
};

torch::jit::Module read_module(const Archive& archive, c10::Device device) {
  try {
    return torch::jit::load(archive.file(), device);
  } catch (const std::exception& error) {
    throw LoadError(explain_load_failure(error));
  }
}

}  // namespace

std::unique_ptr<Backend> load(const Archive& archive, c10::Device device,
                              const LoadOptions& options) {
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto read = [&](const std::string& name) { return archive.record("extra/" + name); };
  auto stored = read_metadata(read);
  return std::make_unique<TorchScriptBackend>(read_module(archive, device), device, options,
                                              std::move(stored), read_stored_text(read));
}

}  // namespace jitney::torchscript
