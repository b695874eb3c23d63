// The protocol's names for element types.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string_view>

// The protocol's name, torch's dtype and the C++ type.
#define JITNEY_DATATYPES(X)          \
  X("BOOL", Bool, bool)              \
  X("UINT8", Byte, uint8_t)          \
  X("UINT16", UInt16, uint16_t)      \
  X("UINT32", UInt32, uint32_t)      \
  X("UINT64", UInt64, uint64_t)      \
  X("INT8", Char, int8_t)            \
  X("INT16", Short, int16_t)         \
  X("INT32", Int, int32_t)           \
  X("INT64", Long, int64_t)          \
  X("FP16", Half, c10::Half)         \
  X("BF16", BFloat16, c10::BFloat16) \
  X("FP32", Float, float)            \
  X("FP64", Double, double)

namespace jitney::protocol {

constexpr std::string_view kText = "BYTES";

inline std::optional<std::string_view> datatype_of(at::ScalarType dtype) {
#define JITNEY_CASE(name, scalar, type) \
  if (dtype == at::ScalarType::scalar) return name;
  JITNEY_DATATYPES(JITNEY_CASE)
#undef JITNEY_CASE
  return std::nullopt;
}

inline std::optional<at::ScalarType> dtype_of(std::string_view datatype) {
#define JITNEY_CASE(name, scalar, type) \
  if (datatype == (name)) return at::ScalarType::scalar;
  JITNEY_DATATYPES(JITNEY_CASE)
#undef JITNEY_CASE
  return std::nullopt;
}

// Calls body(std::type_identity<T>) for a dtype that has a datatype.
template <class F>
void with_type(at::ScalarType dtype, const F& body) {
#define JITNEY_CASE(name, scalar, type) \
  if (dtype == at::ScalarType::scalar) return body(std::type_identity<type>{});
  JITNEY_DATATYPES(JITNEY_CASE)
#undef JITNEY_CASE
}

}  // namespace jitney::protocol
