// Turns the body of an inference request into tensors.
#pragma once

#include "jitney/serving_options.h"
#include "runtime/serving/protocol/responses.h"

namespace jitney::protocol {

struct WantedOutput {
  std::string name;
  bool binary;
  int64_t classes = 0;  // If positive, return this many top classes in place of the scores.
};

// The parts of a request that determine the form of its response.
struct ReplyFormat {
  std::optional<std::string> id;
  std::vector<WantedOutput> outputs;  // Empty means all outputs.
  bool binary = false;                // The default for every output.
};

struct Decoded {
  NamedValues inputs;
  size_t bytes = 0;  // The memory that the inputs hold.
  ReplyFormat format;
  CallOptions call;
};

// Parses the header kJsonLengthHeader. Throws InputError.
std::optional<size_t> read_json_length(std::optional<std::string_view> header);

// Never allocates more for a tensor than the body has data for. Throws InputError and HttpError.
Decoded decode_inference(std::string_view body, std::optional<size_t> json_length,
                         const Signature& signature, const ServerOptions& limits);

}  // namespace jitney::protocol
