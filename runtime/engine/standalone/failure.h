// The errors of the standalone engine, which has no torch to fall back on.
#pragma once

#include <stdexcept>
#include <string>

#include "jitney/engine.h"
#include "runtime/engine/graph/constant.h"

namespace jitney::engine::standalone {

struct Failure : std::runtime_error {
  Failure(jitney_status code, const std::string& message) : runtime_error(message), status(code) {}
  jitney_status status;
};

[[noreturn]] inline void refuse_file(const std::string& problem) {
  throw Failure(JITNEY_BAD_FILE,
                "the file is damaged (" + problem + "); copy it or compile the model again");
}

constexpr std::pair<DType, std::string_view> kDTypeNames[] = {{DType::float32, "float32"},
                                                              {DType::float64, "float64"},
                                                              {DType::int64, "int64"},
                                                              {DType::uint8, "uint8"},
                                                              {DType::boolean, "bool"}};

// "float32[2, 3]"
inline std::string describe(DType dtype, const Dims& sizes) {
  std::string text = "an unknown dtype";
  for (const auto& [known, name] : kDTypeNames) {
    if (known == dtype) text = name;
  }
  text += '[';
  for (int i = 0; i < sizes.size(); ++i) text.append(i > 0 ? ", " : "") += std::to_string(sizes[i]);
  return text + ']';
}

inline int64_t bytes_of(DType dtype, const Dims& sizes) {
  const int64_t elements = sizes.product();
  require(elements < int64_t{1} << 56, "a tensor is too large");
  return elements * element_bytes(dtype);
}

}  // namespace jitney::engine::standalone
