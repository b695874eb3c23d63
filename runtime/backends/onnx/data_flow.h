// Finds data-dependent control flow and shapes in an ONNX graph, which rule batching out.
#pragma once

#include <set>

#include "runtime/backends/onnx/graph.h"

namespace jitney::onnx {

// The first operator, such as "onnx::If", whose path or output size may depend on the values of the
// inputs named in `data`, and not just on their sizes. Empty if there is none. Throws LoadError.
std::string find_data_branch(const ModelFile& file, std::set<std::string_view> data);

}  // namespace jitney::onnx
