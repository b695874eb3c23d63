// Boost.JSON, with the settings that the runtime uses everywhere.
#pragma once

#include <boost/json.hpp>
#include <string>
#include <string_view>

namespace jitney {

namespace json = boost::json;

struct JsonOptions {
  int max_depth = 32;
  // If false, numbers parse four times as fast but may be off in a double's last bits.
  bool precise = true;
};

// Skips a leading byte-order mark. Throws std::invalid_argument with the reason.
json::value parse_json(std::string_view text, json::storage_ptr storage = {},
                       JsonOptions settings = {});

inline std::string text_of(const json::value& value) { return std::string(value.as_string()); }

// Removes the source location that Boost appends to its error messages.
inline std::string without_location(const std::string& message) {
  return message.substr(0, message.find(" ["));
}

bool is_utf8(std::string_view text);

// Returns `text` as a JSON string. If it is not UTF-8, bytes outside ASCII become question marks.
std::string quote(std::string_view text);

}  // namespace jitney
