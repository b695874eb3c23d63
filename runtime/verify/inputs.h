// Makes inputs for a model: from its signature, or by changing an example. All are seeded.
#pragma once

#include <span>

#include "jitney/signature.h"

namespace jitney::verify {

// An input's name, and one of its dimensions.
using Axis = std::pair<std::string, int64_t>;

// Floats are standard normal, and bytes cover their range. Other integers are 0 or 1, which are
// valid as token ids and as masks alike.
JITNEY_API at::Tensor random_tensor(at::ScalarType dtype, at::IntArrayRef shape, uint64_t seed);

// Inputs that fit a signature, with `size` for each free dimension but the first. Nothing if the
// signature says too little.
std::optional<NamedValues> generate_inputs(const Signature& signature, int64_t size);

// Repeats or drops slices, so that values such as token ids stay valid.
JITNEY_API NamedValues resized(NamedValues inputs, std::span<const Axis> axes, int64_t size);

// The same, with measured values shuffled and varied: repeated slices would hide a mix-up, and tie
// in a sort.
NamedValues resized_and_varied(NamedValues inputs, std::span<const Axis> axes, int64_t size);

// Values that take the other side of common tests on data: shuffled, zero, negated, random, large.
std::vector<at::Tensor> other_values(const at::Tensor& tensor);

// Rows that lie far apart in their values, from the rows of a batch. Their number is fixed.
std::vector<at::Tensor> distant_rows(const at::Tensor& batch);

// Inputs of a call's form with new values, best first. Indices and lengths keep theirs, since
// others may be out of range.
std::vector<NamedValues> with_new_values(const NamedValues& inputs);

// Inputs of an example's form that hold nothing of its data, best first. A model may refuse any.
std::vector<NamedValues> stand_ins(const NamedValues& example);

// With the last bits of each float changed.
at::Tensor shaken(const at::Tensor& tensor, uint64_t seed);

}  // namespace jitney::verify
