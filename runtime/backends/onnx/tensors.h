// Converts between flat values and ONNX Runtime's tensors.
#pragma once

#include <ATen/core/ivalue.h>

#include "runtime/backends/onnx/library.h"

namespace jitney::onnx {

// Shares the memory of `dense`, a contiguous CPU tensor that must outlive the result.
Owned<OrtValue> view_tensor(const at::Tensor& dense);

// Strings travel as a flat list, which fills the first free dimension (-1) of `shape`.
Owned<OrtValue> copy_strings(at::ArrayRef<c10::IValue> strings, std::vector<int64_t> shape);

// Returns a tensor, or a flat list of strings. It is a copy, since an output may lie in the
// session's weights or its arena, which end with the session.
c10::IValue copy_output(OrtValue* value);

}  // namespace jitney::onnx
