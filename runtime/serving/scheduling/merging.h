// Joins requests along their leading dimension, and parts the result again.
#pragma once

#include <span>

#include "jitney/signature.h"

namespace jitney::batching {

// An input that the signature calls a tensor has rows. The others are settings, such as a number,
// and requests that share a batch must agree on them.
class Merger {
 public:
  explicit Merger(const Signature& signature);

  // Nothing unless all its tensors have one leading size, which is not zero.
  [[nodiscard]] std::optional<int64_t> rows_of(const NamedValues& inputs) const;
  [[nodiscard]] bool fit_together(const NamedValues& a, const NamedValues& b) const;
  [[nodiscard]] NamedValues merge(std::span<const NamedValues* const> requests) const;
  [[nodiscard]] bool has_rows(const NamedValue& input) const;

 private:
  std::vector<std::string> settings_;
};

// Whether a result consists of tensors with this leading size.
bool splits_into(const c10::IValue& result, int64_t rows);

// Views of some rows of such a result.
c10::IValue take_rows(const c10::IValue& result, int64_t first, int64_t count);

}  // namespace jitney::batching
