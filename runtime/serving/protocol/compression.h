// The content encodings gzip and deflate, which is zlib's format.
#pragma once

#include "jitney/service.h"

namespace jitney::protocol {

enum class Encoding : uint8_t { identity, gzip, deflate };

// From Content-Encoding. Throws Refusal for another.
Encoding request_encoding(std::optional<std::string_view> header);
// From Accept-Encoding.
Encoding response_encoding(std::optional<std::string_view> header);

// Stops as soon as the result passes `limit`. Throws Refusal and InputError.
std::string decompress(std::string_view body, Encoding encoding, size_t limit);

// Leaves a small body as it is.
void compress(Response& response, Encoding encoding);

}  // namespace jitney::protocol
