// Turns the body of an inference request into tensors.
#pragma once

#include "jitney/signature.h"
#include "protocol/messages.h"

namespace jitney::protocol {

struct WantedOutput {
  std::string name;
  bool binary;
};

// What the response has to know of its request.
struct ReplyFormat {
  std::optional<std::string> id;
  std::vector<WantedOutput> outputs;  // Empty for all of them.
  bool binary = false;                // For all of them.
};

struct Inference {
  NamedValues inputs;
  size_t bytes = 0;  // That the inputs hold.
  ReplyFormat format;
};

// Never allocates more for a tensor than the body has data for. Throws InputError.
Inference decode_inference(const Request& request);

}  // namespace jitney::protocol
