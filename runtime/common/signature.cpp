#include "jitney/signature.h"

#include "runtime/common/text.h"

namespace jitney {

std::string to_string(const ValueSpec& spec) {
  if (spec.type != "Tensor") return spec.type;
  std::string text = spec.dtype ? dtype_name(*spec.dtype) : "Tensor";
  if (!spec.shape) return text;
  const auto size = [](const Dim& dim) {
    return dim.size ? std::to_string(*dim.size) : dim.name.empty() ? "?" : dim.name;
  };
  return text + "[" + join(*spec.shape, size) + "]";
}

}  // namespace jitney
