// The path of a request's target.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace jitney::protocol {

using Path = std::vector<std::string>;
using Query = std::map<std::string, std::string>;

// Clients put keys into the query, so it is never logged.
inline std::string_view without_query(std::string_view target) {
  return target.substr(0, target.find('?'));
}

// The percent-decoded parts of a target's path.
Path split_path(std::string_view target);
// The decoded parameters of a target's query. Of several with one name, the last counts.
Query split_query(std::string_view target);

}  // namespace jitney::protocol
