#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "jitney/error.h"
#include "jitney/program.h"
#include "jitney/signature.h"

namespace jitney {

struct LoadOptions {
  std::string device = "cpu";
  // Shared libraries that register the model's custom operators. They stay loaded.
  std::vector<std::filesystem::path> op_libraries;
  // The method to call, such as "encode" or "encoder.forward". By default `forward`, or the only
  // one. Where that leaves a choice, calls are refused until method() makes it.
  std::string method;
  // For ONNX Runtime, which fixes its team on loading. By default torch's, within the budget.
  std::optional<int> threads = std::nullopt;
  // Runs ONNX files and torch.export programs, in place of the engines that are built in.
  ProgramHost host = nullptr;
  // Off, TorchScript runs its graph as it is: without jitney's passes.
  bool optimize = true;
};

struct ModelInfo {
  std::string format;  // "torchscript", "onnx", "torch.export", "aotinductor" or "pipeline"
  std::vector<std::string> methods;
  std::vector<std::string> operators;  // That the methods use in eval mode; sorted.
  std::vector<std::string> state;      // Attributes that a call may write to.
  std::vector<std::string> warnings;
  int64_t weight_bytes = 0;
  // An operator at which the inputs' values may steer the model, which rules batching out.
  std::string data_branch;
  // What was done on loading to make it faster, or why nothing was. For people.
  std::vector<std::string> optimizations = {};
};

class Stream;

// A handle to one method of a loaded model. Copies share weights and state, and every member may
// be called from many threads at once. Calls to a stateful model take turns.
//
// Models run in eval mode, and results have no gradients. They never change their inputs, and
// results never share memory with weights or state.
class JITNEY_API Model {
 public:
  // Takes TorchScript, ONNX and AOTInductor packages, whatever the file's name, and folders that
  // `jitney optimize` wrote. Throws LoadError.
  static Model load(const std::filesystem::path& path, const LoadOptions& options = {});

  // Inputs and outputs in the signature's order. Numbers travel as tensors of one element.
  // This and the next two throw InputError.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) const;
  // Inputs and outputs under the signature's names.
  NamedValues infer(NamedValues inputs) const;
  // The method's own arguments and result.
  c10::IValue call(std::vector<c10::IValue> arguments, NamedValues keywords = {}) const;
  // The two halves of infer().
  [[nodiscard]] c10::IValue call_flat(NamedValues inputs) const;
  [[nodiscard]] NamedValues outputs_of(const c10::IValue& result) const;

  // The method's arguments, and its result, under the signature's names.
  [[nodiscard]] NamedValues name_inputs(std::vector<c10::IValue> arguments,
                                        NamedValues keywords = {}) const;
  [[nodiscard]] static NamedValues name_outputs(const c10::IValue& result);

  // References live as long as this handle or a copy of it.
  [[nodiscard]] const Signature& signature() const;
  [[nodiscard]] const c10::FunctionSchema& schema() const;  // Without `self`.
  // What is known so far: the first call may add to `optimizations` and to `state`.
  [[nodiscard]] const ModelInfo& info() const;
  // A copy of the stored inputs, for infer(). Empty if there are none.
  [[nodiscard]] NamedValues example() const;

  // Another method, on the same state. Throws InputError if there is none of that name.
  [[nodiscard]] Model method(const std::string& name) const;
  // Throws InputError, listing the methods, if loading left the choice between them open.
  void require_chosen_method() const;
  // The same method and state, checked against another signature.
  [[nodiscard]] Model with_signature(Signature signature, NamedValues example = {}) const;
  // The same, with other names and shapes for run() and infer(): one alias for each entry of
  // `signature`, whose shapes must be known.
  [[nodiscard]] Model with_aliases(Signature signature, std::vector<Alias> inputs,
                                   std::vector<Alias> outputs) const;

  [[nodiscard]] bool stateful() const { return !info().state.empty(); }
  // The same weights with a state of its own, which begins as the saved one.
  [[nodiscard]] Stream stream() const;
  // The same weights with a state of its own, which begins as this one's is now.
  [[nodiscard]] Model clone() const;
  // Goes back to the saved state.
  void reset() const;

 private:
  struct Loaded;
  struct Entry;
  struct State;
  Model(std::shared_ptr<const Loaded> loaded, std::shared_ptr<const Entry> entry,
        std::shared_ptr<State> state);

  std::shared_ptr<const Loaded> loaded_;
  std::shared_ptr<const Entry> entry_;
  std::shared_ptr<State> state_;
};

class JITNEY_API Stream : public Model {
  friend class Model;
  explicit Stream(Model model) : Model(std::move(model)) {}
};

}  // namespace jitney
