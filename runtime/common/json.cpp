#include "runtime/common/json.h"

#include <algorithm>
#include <boost/json/src.hpp>
#include <boost/version.hpp>
#include <stdexcept>

namespace jitney {
namespace {

bool is_ascii(char c) { return static_cast<unsigned char>(c) < 0x80; }

}  // namespace

json::value parse_json(std::string_view text, json::storage_ptr storage, JsonOptions settings) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);  // Windows tools write this mark.
  json::parse_options options;
  options.max_depth = settings.max_depth;
#if BOOST_VERSION >= 108400
  if (settings.precise) options.numbers = json::number_precision::precise;
  options.allow_infinity_and_nan = true;  // Python's encoders write them bare.
#endif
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
  if (std::ranges::all_of(text, is_ascii)) return true;
  boost::system::error_code error;
  json::parse(json::serialize(json::string_view(text)), error);  // The parser validates strings.
  return !error;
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
