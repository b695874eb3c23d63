// Freezing for the tools that write new files, such as quantization and splitting.
#pragma once

#include "runtime/backends/torchscript/methods.h"

namespace jitney::torchscript {

// Replaces every attribute that is not `state` with a constant, folds constants and removes dead
// code, in the methods' own graphs. Call it again after a rewrite, to fold what the rewrite added.
//
// `module` must be in eval mode, and `state` holds the paths in ModelInfo::state. The graphs are
// valid only while `module` lives. Throws Error if torch would drop one of the model's writes when
// it loads a file with these graphs.
JITNEY_API void freeze(const torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                       const std::vector<std::string>& state);

}  // namespace jitney::torchscript
