// Splits the result of a batch along its leading dimension.
#pragma once

#include <ATen/core/ivalue.h>

namespace jitney {

// Whether a result consists of tensors with this leading size.
bool splits_into(const c10::IValue& result, int64_t rows);

// Returns views of some rows of a result for which splits_into() holds.
c10::IValue take_rows(const c10::IValue& result, int64_t first, int64_t count);

}  // namespace jitney
