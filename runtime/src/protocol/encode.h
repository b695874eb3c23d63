// Writes the protocol's responses.
#pragma once

#include "protocol/decode.h"

namespace jitney::protocol {

// Every model has one version.
constexpr std::string_view kModelVersion = "1";

Response encode_server_metadata();

Response encode_model_metadata(const std::string& model, const Signature& signature);

// Throws InputError if the request asked for what these outputs cannot give.
Response encode_inference(const std::string& model, const ReplyFormat& format,
                          const NamedValues& outputs);

}  // namespace jitney::protocol
