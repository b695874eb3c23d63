// Turns the body of an inference request into tensors.
#pragma once

#include "jitney/signature.h"
#include "runtime/serving/protocol/messages.h"

namespace jitney::protocol {

struct WantedOutput {
  std::string name;
  bool binary;
  int64_t classes = 0;  // If set, the best so many, in place of the scores.
};

// What the response has to know of its request.
struct ReplyFormat {
  std::optional<std::string> id;
  std::vector<WantedOutput> outputs;  // Empty for all of them.
  bool binary = false;                // For all of them.
};

struct Decoded {
  NamedValues inputs;
  size_t bytes = 0;  // That the inputs hold.
  ReplyFormat format;
  CallOptions call;
};

// From the header's text. Throws InputError.
std::optional<size_t> read_json_length(std::optional<std::string_view> header);

// Never allocates more for a tensor than the body has data for. Throws InputError and Refusal.
Decoded decode_inference(std::string_view body, std::optional<size_t> json_length,
                         const Signature& signature, const ServerOptions& limits);

}  // namespace jitney::protocol
