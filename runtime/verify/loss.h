// How far the answers of a lossy model, such as a quantized one, are from the original's.
#pragma once

#include <span>

#include "jitney/signature.h"

namespace jitney::verify {

// The norm of the difference over the norm of the expected values, for one output over several
// samples. Channels that are many times smaller than the largest are measured among themselves
// too, and the worst such figure counts, so that box coordinates do not hide the scores beside
// them. Each pair has the same shape.
double relative_error(const std::vector<at::Tensor>& actual,
                      const std::vector<at::Tensor>& expected);

struct Loss {
  // The largest among the outputs: relative_error() for floats, and otherwise the share of values
  // that differ. Infinite if the shapes differ.
  double error = 0;
  // The rows of the first output that may hold scores (floats, as [classes] or [rows, classes]),
  // and how many of them have their largest value at another class. Zero if there is none.
  int64_t choices = 0;
  int64_t changed_choices = 0;
};

// Takes one result for each sample.
JITNEY_API Loss measure_loss(std::span<const NamedValues> actual,
                             std::span<const NamedValues> expected);

}  // namespace jitney::verify
