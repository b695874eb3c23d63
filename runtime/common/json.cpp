#include "runtime/common/json.h"

#include <algorithm>
#include <boost/json/src.hpp>
#include <boost/locale/utf.hpp>
#include <stdexcept>

namespace jitney {
namespace {

bool is_ascii(char c) { return static_cast<unsigned char>(c) < 0x80; }

}  // namespace

json::value parse_json(std::string_view text, json::storage_ptr storage, JsonOptions settings) {
  // Windows tools write a byte-order mark.
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  json::parse_options options;
  options.max_depth = settings.max_depth;
  if (settings.precise) options.numbers = json::number_precision::precise;
  options.allow_infinity_and_nan = true;  // Python's json module writes them unquoted.
  boost::system::error_code error;
  json::value value = json::parse(text, error, std::move(storage), options);
  if (error == json::error::too_deep) {
    throw std::invalid_argument("nested deeper than " + std::to_string(settings.max_depth) +
                                " levels");
  }
  if (error) throw std::invalid_argument(error.message());
  return value;
}

bool is_utf8(std::string_view text) {
  namespace utf = boost::locale::utf;
  for (auto at = text.begin(); at != text.end();) {
    const utf::code_point point = utf::utf_traits<char>::decode(at, text.end());
    if (point == utf::illegal || point == utf::incomplete) return false;
  }
  return true;
}

std::string quote(std::string_view text) {
  if (std::ranges::all_of(text,
                          [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; })) {
    return std::string("\"").append(text).append("\"");
  }
  if (is_utf8(text)) return json::serialize(json::string_view(text));
  std::string plain(text);
  std::ranges::replace_if(plain, [](char c) { return !is_ascii(c); }, '?');
  return json::serialize(json::string_view(plain));
}

}  // namespace jitney
