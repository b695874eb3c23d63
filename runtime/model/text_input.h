// Puts a tokenizer in front of a model of token ids. Thread-safe.
#pragma once

#include <mutex>
#include <span>

#include "jitney/tokenizer.h"
#include "runtime/backends/metadata.h"
#include "runtime/model/padding.h"

namespace jitney {

// What one call asks for.
struct Texts {
  std::vector<std::string_view> texts;
  // If there are any, each is encoded together with its text, or with the only one.
  std::vector<std::string_view> pairs = {};
  std::optional<bool> truncate = std::nullopt;  // By default as the file says.
  std::optional<int64_t> max_pair_tokens = std::nullopt;
};

class TextInput {
 public:
  // `model` takes `input_ids`, `attention_mask` and `token_type_ids`. Throws Error.
  TextInput(Model model, TextSettings settings, std::shared_ptr<const Tokenizer> tokenizer);

  static const c10::FunctionSchema& schema();
  // Takes checked arguments of that schema, which the result points into.
  static Texts texts_in(const std::vector<c10::IValue>& arguments);
  [[nodiscard]] Signature signature() const;
  [[nodiscard]] const Model& model() const { return model_; }

  // These two throw InputError, as for a text that is too long.
  [[nodiscard]] std::vector<Tokens> encode(const Texts& given) const;
  // Takes ids that a client has made with this model's tokenizer, special tokens included.
  [[nodiscard]] Tokens adopt(std::span<const int32_t> ids, std::optional<bool> truncate) const;

  // Runs the texts in groups of similar length, and returns a row for each, in their order. An
  // output with a value for each token has the longest text's length, and zeros past a text's end.
  [[nodiscard]] c10::IValue run(std::span<const Tokens* const> texts) const;

  // Encodes and runs checked arguments of schema().
  [[nodiscard]] c10::IValue call(const std::vector<c10::IValue>& arguments) const;

  // Null if padding changes the answers, and each text then runs alone. The first call checks this.
  [[nodiscard]] const Padding* padding() const;

 private:
  // Truncates the tokens to the model's length, or refuses them.
  void fit(Tokens& tokens, bool truncate, const std::string& subject) const;
  [[nodiscard]] c10::IValue run_padded(std::span<const Tokens* const> texts) const;

  Model model_;
  TextSettings settings_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  mutable std::mutex checking_;  // Guards the next two.
  mutable bool is_checked_ = false;
  mutable std::optional<Padding> padding_;
};

}  // namespace jitney
