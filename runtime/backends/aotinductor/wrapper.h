// What an AOTInductor package takes, read from the C++ source of its wrapper.
//
// The compiled code checks nothing: it reads past the end of a tensor of the wrong size. Its own
// optional checks refuse a batch of one, which torch.export itself takes. The source is the only
// place where a package says what it expects.
#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace jitney::aotinductor {

using Symbols = std::map<std::string, int64_t>;

// A sum of products of integers and symbols, such as "3L + 2L*s0*s1".
class Polynomial {
 public:
  // Nothing if the text is any other expression.
  static std::optional<Polynomial> parse(std::string_view text);

  [[nodiscard]] std::vector<std::string> symbols() const;
  [[nodiscard]] int64_t evaluate(const Symbols& symbols) const;
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  struct Term {
    int64_t factor = 1;
    std::vector<std::string> symbols;
  };
  std::vector<Term> terms_;
  std::string text_;
};

struct Axis {
  Polynomial size;
  std::optional<Polynomial> stride;
  int64_t least = 1, most = INT64_MAX;  // For a size that has symbols.
};

struct Input {
  at::ScalarType dtype;
  std::vector<Axis> axes;
};

struct Wrapper {
  std::vector<Input> inputs;
  size_t outputs = 0;
  std::vector<std::string> written;  // The buffers that a call may write to.
  int64_t weight_bytes = 0;
  bool reads_values = false;  // Into numbers, as a branch on data does.
};

// Throws LoadError.
Wrapper read_wrapper(std::string_view source);

}  // namespace jitney::aotinductor
