#include "runtime/serving/protocol/path.h"

#include <charconv>

namespace jitney::protocol {

Path split_path(std::string_view target) {
  target = without_query(target);
  Path parts;
  parts.reserve(4);
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i] == '/') continue;
    if (i == 0 || target[i - 1] == '/') parts.emplace_back();
    unsigned char byte = 0;
    const char* digits = target.data() + i + 1;
    const bool escaped = target[i] == '%' && i + 2 < target.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    parts.back() += escaped ? static_cast<char>(byte) : target[i];
    if (escaped) i += 2;
  }
  return parts;
}

}  // namespace jitney::protocol
