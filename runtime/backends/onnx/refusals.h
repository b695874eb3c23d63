// An exported graph refuses an input by failing in a node named "refused: REASON #NUMBER".
#pragma once

#include <string_view>

namespace jitney::onnx {

constexpr std::string_view kRefusalPrefix = "refused: ";

// Ends the name of a refusing node that tests each element alone. A batch then passes only if each
// of its samples would, so the test does not prevent batching.
constexpr std::string_view kPerElementSuffix = " per element";

}  // namespace jitney::onnx
