// Converts, copies and describes single TorchScript values.
#pragma once

#include <functional>

#include "jitney/signature.h"

namespace jitney {

// The dtype in which an int, a float or a bool travels. std::nullopt for any other type.
std::optional<at::ScalarType> number_dtype(const c10::TypePtr& type);

// A list's element type, or else the type itself.
c10::TypePtr element_type(const c10::TypePtr& type);

// Whether `type` is a tensor, a number, a string, or a list of numbers or strings.
JITNEY_API bool is_flat(const c10::TypePtr& type);

// Converts a flat value to a tensor or, for text, to a list of strings.
c10::IValue to_array(const c10::IValue& value);

// Converts a flat value to `type`: the inverse of to_array(). Throws InputError.
c10::IValue convert_flat(const NamedValue& given, const c10::TypePtr& type);

// Copies the containers in `value`, and applies `change` to every tensor in them.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

// The value's type for a message: "float32[2, 3]", "int".
std::string describe(const c10::IValue& value);

}  // namespace jitney
