// Treats tensors and nested lists of text alike, as the arrays that models pass to one another.
#pragma once

#include "jitney/signature.h"

namespace jitney::serving {

std::vector<int64_t> shape_of_array(const c10::IValue& array);

// Converts one of a model's own outputs to an array. `spec` may be null.
c10::IValue array_from_output(const c10::IValue& value, const ValueSpec* spec);
// Converts an array to the form in which a model takes that input.
c10::IValue input_from_array(c10::IValue array, const ValueSpec& spec);

// Adds or removes a leading dimension of 1 where that gives the spec's rank. Triton does so between
// models that batch and models that do not.
c10::IValue with_rank_of(c10::IValue array, const ValueSpec& spec);

// Checks the names, types and shapes of a call's inputs. Throws InputError.
void check_arrays(const std::vector<ValueSpec>& specs, const NamedValues& inputs);

// Null if there is none.
const ValueSpec* find_spec(const std::vector<ValueSpec>& specs, std::string_view name);

}  // namespace jitney::serving
