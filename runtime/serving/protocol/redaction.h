// Keeps the server's file paths out of replies, and what clients sent out of the default log.
#pragma once

#include <string>
#include <string_view>

namespace jitney::protocol {

// The message, with each absolute path of this machine cut down to its last component.
std::string without_paths(std::string_view message);

// "METHOD /path", with * for each part that is not a word of the protocol. The first `known_parts`
// parts of the path are kept, since the router has matched them with a model and its version.
std::string redacted_route(std::string_view method, std::string_view target, size_t known_parts);

// What the default log says in place of an error's message, which may quote the request.
// `decoded` tells that the request was a well-formed call of a model.
std::string redacted_error(int status, std::string_view message, bool decoded);

}  // namespace jitney::protocol
