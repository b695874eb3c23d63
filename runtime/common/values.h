// Between TorchScript's nested values and the flat, named ones of jitney/signature.h.
#pragma once

#include <ATen/core/function_schema.h>

#include <functional>

#include "jitney/signature.h"

namespace jitney {

// The signature that a schema alone gives.
Signature derive_signature(const c10::FunctionSchema& schema);

// The first part of `type` that has no flat form, or null.
c10::TypePtr find_unflattenable(const c10::TypePtr& type);

// None has no flat form, and is left out.
NamedValues flatten_arguments(const c10::FunctionSchema& schema,
                              const std::vector<c10::IValue>& arguments);
NamedValues flatten_result(const c10::IValue& result);

// All of a schema's arguments, from flat values. Numbers may be given as tensors, and a string as
// a list of one. Throws InputError.
std::vector<c10::IValue> assemble_arguments(const c10::FunctionSchema& schema, NamedValues values);

// A flat value as `type` has it: the inverse of to_array(). Throws InputError.
c10::IValue convert_flat(const NamedValue& given, const c10::TypePtr& type);

// A flat value as a tensor or, for text, as a list of strings.
c10::IValue to_array(const c10::IValue& value);

// A copy of the containers in `value`, with `change` applied to every tensor in them.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

// "float32[2, 3]", "int"
std::string describe(const c10::IValue& value);

}  // namespace jitney
