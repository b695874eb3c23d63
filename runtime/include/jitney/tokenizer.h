// Lets a model take text. The Python package supplies a Tokenizer from the `tokenizers` library.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "jitney/error.h"

namespace jitney {

struct Token {
  // What a token stands for. Only those of a text are removed when it is truncated.
  enum class Source : uint8_t { special, text, text_pair };

  int32_t id;
  uint8_t type;  // Its value in `token_type_ids`.
  Source source;
};
using Tokens = std::vector<Token>;

class JITNEY_API Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Encodes UTF-8 with the model's special tokens, and neither pads nor truncates. Called from many
  // threads at once.
  [[nodiscard]] virtual Tokens encode(std::string_view text,
                                      std::optional<std::string_view> text_pair) const = 0;
};

}  // namespace jitney
