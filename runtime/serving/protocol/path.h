// The path of a request's target.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace jitney::protocol {

using Path = std::vector<std::string>;

// No route reads the query, and clients put keys there, so it is never logged or sent back.
inline std::string_view without_query(std::string_view target) {
  return target.substr(0, target.find('?'));
}

// The percent-decoded parts of a target's path.
Path split_path(std::string_view target);

}  // namespace jitney::protocol
