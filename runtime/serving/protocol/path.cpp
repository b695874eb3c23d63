#include "runtime/serving/protocol/path.h"

#include <algorithm>
#include <charconv>

namespace jitney::protocol {
namespace {

std::string percent_decoded(std::string_view text) {
  if (text.find('%') == std::string_view::npos) return std::string(text);
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

// Skips empty parts.
template <class F>
void for_each_part(std::string_view text, char separator, const F& visit) {
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    if (end > start) visit(text.substr(start, end - start));
  }
}

}  // namespace

Path split_path(std::string_view target) {
  Path parts;
  parts.reserve(4);
  for_each_part(without_query(target), '/',
                [&](std::string_view part) { parts.push_back(percent_decoded(part)); });
  return parts;
}

Query split_query(std::string_view target) {
  std::string text(target.substr(std::min(without_query(target).size() + 1, target.size())));
  std::ranges::replace(text, '+', ' ');
  Query query;
  for_each_part(text, '&', [&](std::string_view pair) {
    const std::string_view name = pair.substr(0, pair.find('='));
    query[percent_decoded(name)] =
        percent_decoded(pair.substr(std::min(name.size() + 1, pair.size())));
  });
  return query;
}

}  // namespace jitney::protocol
