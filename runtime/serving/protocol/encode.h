// Writes the response to an inference request.
#pragma once

#include "runtime/serving/protocol/decode.h"

namespace jitney::protocol {

// `head` is the start of the JSON, with the model's name. Throws InputError if the request asked
// for an output that does not exist, or in a form that it cannot take.
Response encode_inference(std::string_view head, const ReplyFormat& format,
                          const Signature& signature, const NamedValues& outputs);

}  // namespace jitney::protocol
