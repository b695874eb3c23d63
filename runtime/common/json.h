// Boost.JSON, with the settings that the runtime uses everywhere.
#pragma once

#include <boost/json.hpp>
#include <string>
#include <string_view>

namespace jitney {

namespace json = boost::json;

struct JsonOptions {
  int max_depth = 32;
  // Without it a number may be off in a double's last bits, and is read four times as fast.
  bool precise = true;
};

// Throws std::invalid_argument with the reason.
json::value parse_json(std::string_view text, json::storage_ptr storage = {},
                       JsonOptions settings = {});

inline std::string text_of(const json::value& value) { return std::string(value.as_string()); }

// Boost appends the place in its headers that threw.
inline std::string without_location(const std::string& message) {
  return message.substr(0, message.find(" ["));
}

bool is_utf8(std::string_view text);

// A JSON string. Where `text` is not UTF-8, bytes outside ASCII become question marks.
std::string quote(std::string_view text);

}  // namespace jitney
