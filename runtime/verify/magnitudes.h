// How large a tensor's elements typically are, as a whole and around one element.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <unordered_map>
#include <vector>

namespace jitney::verify {

// Quantiles of the distinct magnitudes that are finite and not zero, up to the first wide jump
// between them. So neither a few huge elements nor a mask, however much it covers, can move them.
struct Quantiles {
  double lower_quartile = 0;
  double median = 0;
};

// A slice is all elements that share one index on one axis: a channel, a row or a sample. Any axis
// may be the one along which scales differ, so an element is judged by every slice through it.
class Magnitudes {
 public:
  // Takes absolute values: contiguous, float64 and on the CPU.
  explicit Magnitudes(at::Tensor magnitudes);

  struct Range {
    Quantiles least, greatest;
  };

  [[nodiscard]] const Quantiles& whole() const { return whole_; }
  // Over the slices through the element at a flat index. Slices with too few distinct values to
  // have a scale are left out, and if all are, the whole tensor stands in.
  Range around(int64_t index);

 private:
  const std::optional<Quantiles>& slice(int64_t axis, int64_t position);

  at::Tensor magnitudes_;
  Quantiles whole_;
  std::vector<std::unordered_map<int64_t, std::optional<Quantiles>>> slices_;  // For each axis.
};

}  // namespace jitney::verify
