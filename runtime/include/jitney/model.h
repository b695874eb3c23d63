#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "jitney/error.h"
#include "jitney/loading.h"
#include "jitney/plan_step.h"
#include "jitney/signature.h"
#include "jitney/tokenizer.h"

namespace jitney {

// Maps an input or output of a replacement signature to one of the model's own.
struct NameMapping {
  std::string target;
  // The shape that the model uses, if it differs. Each -1 takes the next free size.
  std::optional<std::vector<int64_t>> shape = std::nullopt;
};

class Stream;
class TextInput;

// A handle to one method of a loaded model. Copies share weights and state, and every member may be
// called from many threads at once. Calls to a stateful model run one at a time.
//
// Models run in eval mode, and results have no gradients. A call never changes its inputs, and its
// results never share memory with weights or state.
class JITNEY_API Model {
 public:
  // Takes TorchScript, ONNX and AOTInductor packages, whatever the file's name, and folders that
  // `jitney optimize` wrote. Throws LoadError.
  static Model load(const std::filesystem::path& path, const LoadOptions& options = {});

  // Takes and returns tensors in the signature's order. A number is a tensor of one element. run(),
  // infer() and call() throw InputError and OutOfMemory.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) const;
  // Takes and returns values under the signature's names.
  NamedValues infer(NamedValues inputs) const;
  // Takes the method's own arguments, and returns its own, possibly nested, result.
  c10::IValue call(std::vector<c10::IValue> arguments, NamedValues keywords = {}) const;
  // infer(inputs) is outputs_of(call_flat(inputs)).
  [[nodiscard]] c10::IValue call_flat(NamedValues inputs) const;
  [[nodiscard]] NamedValues outputs_of(const c10::IValue& result) const;

  // Runs call() or infer() on a copy of the state, and returns the steps that it took. There are
  // none if the engine does not run this model or this form of call; info() then says why.
  [[nodiscard]] std::vector<PlanStep> explain(const std::vector<c10::IValue>& arguments,
                                              const NamedValues& keywords = {}) const;
  [[nodiscard]] std::vector<PlanStep> explain_flat(const NamedValues& inputs) const;

  // Flatten the method's arguments, or its result, into values under the signature's names.
  [[nodiscard]] NamedValues name_inputs(std::vector<c10::IValue> arguments,
                                        NamedValues keywords = {}) const;
  [[nodiscard]] static NamedValues name_outputs(const c10::IValue& result);

  // The returned references stay valid as long as this handle or a copy of it lives.
  [[nodiscard]] const Signature& signature() const;
  [[nodiscard]] const c10::FunctionSchema& schema() const;  // Without `self`.
  // The first call of the model may add to `optimizations` and to `state`.
  [[nodiscard]] const ModelInfo& info() const;
  // A copy of the stored example inputs, ready for infer(). Empty if the file has none.
  [[nodiscard]] NamedValues example() const;
  // The parameters of a TorchScript model that was loaded without `optimize`, and otherwise none.
  // They are the model's own memory, and must not be written to.
  [[nodiscard]] NamedValues parameters() const;

  // A handle to another method, which shares this handle's state. Throws InputError for an unknown
  // name.
  [[nodiscard]] Model method(const std::string& name) const;
  // Throws InputError, listing the methods, if no method was chosen and there is no default.
  void require_chosen_method() const;
  // A handle to the same method and state that checks inputs against another signature.
  [[nodiscard]] Model with_signature(Signature signature, NamedValues example = {}) const;
  // A handle whose run() and infer() use the names and shapes of `signature`. Each of its entries
  // needs a known shape, and one mapping.
  [[nodiscard]] Model with_name_mapping(Signature signature, std::vector<NameMapping> inputs,
                                        std::vector<NameMapping> outputs) const;

  // The tokenizer.json that `jitney prepare` stored for this method. Empty if there is none.
  [[nodiscard]] std::string_view stored_tokenizer() const;
  // A handle that takes text, and encodes it with `tokenizer`, which was made from that JSON.
  [[nodiscard]] Model with_tokenizer(std::shared_ptr<const Tokenizer> tokenizer) const;
  // The reverse: a handle that takes token ids. For any other model, a copy of this handle.
  [[nodiscard]] Model without_tokenizer() const;
  // For the server, which tokenizes a request before it queues it. Null unless this takes text.
  [[nodiscard]] const TextInput* text_input() const;
  // The method's arguments for the inputs of call_flat(), with defaults filled in.
  [[nodiscard]] std::vector<c10::IValue> arguments_of(NamedValues inputs) const;

  [[nodiscard]] bool stateful() const { return !info().state.empty(); }
  // A handle that shares the weights and has its own state, starting from the saved state.
  [[nodiscard]] Stream stream() const;
  // A handle that shares the weights and has its own state, starting from a copy of the current
  // state.
  [[nodiscard]] Model clone() const;
  // Like stream(), but on a copy of parameters() whose last bits are changed. The change in its
  // answers shows the model's rounding noise.
  [[nodiscard]] Model perturbed() const;
  // Restores the state that was saved in the file.
  void reset() const;
  // The values of the current state, not copied, in an order that all streams share. Empty if the
  // format cannot show them. set_state() takes as many values, of the same types.
  [[nodiscard]] std::vector<c10::IValue> state() const;
  void set_state(const std::vector<c10::IValue>& values) const;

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
