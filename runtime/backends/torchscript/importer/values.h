// Converts between torch's values and the engine's.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include "runtime/engine/program/value.h"

namespace jitney::torchscript {

// Whether values of this type can be converted both ways.
bool is_engine_type(const c10::TypePtr& type);

// Throws a Refusal for a value of another type. `convert_tensor` takes each tensor, and
// `on_list` is told of each list or tuple before its items.
engine::Value to_engine(const c10::IValue& value,
                        c10::function_ref<engine::Value(const c10::IValue&)> convert_tensor,
                        c10::function_ref<void(engine::List&)> on_list);

// For a value that is neither a tensor nor a list.
c10::IValue scalar_to_torch(const engine::Value& value, const c10::TypePtr& type);

// The type of item `index` in a list or a tuple, which may be optional.
c10::TypePtr item_type(const c10::TypePtr& container, size_t index);
c10::IValue make_container(const c10::TypePtr& type, std::vector<c10::IValue> items);

// The items of a list or a tuple, or nothing for another value.
std::optional<at::ArrayRef<c10::IValue>> items_of(const c10::IValue& value);

}  // namespace jitney::torchscript
