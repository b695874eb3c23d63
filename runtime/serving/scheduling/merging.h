// Concatenates requests along their leading dimension.
#pragma once

#include <span>

#include "runtime/model/padding.h"
#include "runtime/model/rows.h"

namespace jitney::serving {

// Tensor inputs have rows, which are concatenated. Other inputs, such as numbers, are settings, and
// requests that share a batch must agree on them.
class Merger {
 public:
  explicit Merger(const Model& model);

  // The leading size that all of a request's tensors share. std::nullopt if it differs or is zero.
  [[nodiscard]] std::optional<int64_t> rows_of(const NamedValues& inputs) const;
  // With `padding`, requests may differ in their length, and are merged at `length`.
  [[nodiscard]] bool fit_together(const NamedValues& a, const NamedValues& b,
                                  const Padding* padding = nullptr) const;
  [[nodiscard]] NamedValues merge(std::span<const NamedValues* const> requests,
                                  const Padding* padding = nullptr, int64_t length = 0) const;
  [[nodiscard]] bool has_rows(const NamedValue& input) const;
  // Whether the signature leaves the number of rows open.
  [[nodiscard]] bool has_free_rows() const { return has_free_rows_; }

 private:
  bool has_free_rows_ = true;
  std::vector<std::string> settings_;
};

}  // namespace jitney::serving
