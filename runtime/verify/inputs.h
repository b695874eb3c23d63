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

// Generates inputs that fit a signature, with `size` for each free dimension but the batch. Returns
// std::nullopt if a dtype or shape is unknown.
std::optional<NamedValues> generate_inputs(const Signature& signature, int64_t size);

// Resizes the given axes by repeating or dropping slices, so that values such as token ids stay
// valid.
JITNEY_API NamedValues resized(NamedValues inputs, std::span<const Axis> axes, int64_t size);

// Like resized(), but also shuffles and varies fractional floats: repeated slices would hide an
// indexing error, and would tie in a sort.
NamedValues resized_and_varied(NamedValues inputs, std::span<const Axis> axes, int64_t size);

// Values that take the other side of common tests on data: shuffled, zero, negated, random, large.
std::vector<at::Tensor> other_values(const at::Tensor& tensor);

// Derives a fixed number of rows with very different values from the rows of a batch.
std::vector<at::Tensor> distant_rows(const at::Tensor& batch);

// Variants of a call's inputs with new values, most useful first. Indices and lengths keep their
// values, since others may be out of range.
std::vector<NamedValues> with_new_values(const NamedValues& inputs);

// Candidate inputs with the example's dtypes and shapes and none of its data, most useful first. A
// model may refuse any of them.
std::vector<NamedValues> stand_ins(const NamedValues& example);

// Returns the tensor with the last bits of each float changed.
at::Tensor perturbed(const at::Tensor& tensor, uint64_t seed);

}  // namespace jitney::verify
