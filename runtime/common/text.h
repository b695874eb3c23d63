// Helpers for building error messages.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <string>

namespace jitney {

template <class E, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw E(c10::str(parts...));
}

// The dtype's name as users write it: "float32".
inline std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

// Joins name_of(item) for each item, with commas.
template <class Items, class F>
std::string join(const Items& items, const F& name_of) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(name_of(item));
  return text;
}

template <class Items>
std::string join_names(const Items& items) {
  return items.empty() ? "none" : join(items, [](const auto& item) { return item.name; });
}

// The message without torch's C++ backtrace.
inline std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace jitney
