// Turns the body of an inference request into tensors.
#pragma once

#include "jitney/serving_options.h"
#include "runtime/serving/protocol/memory.h"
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
  bool is_grpc = false;
};

struct Decoded {
  NamedValues inputs;
  ReplyFormat format;
  CallOptions call;
  std::string parameters = {};  // The request's, as JSON, if the context keeps them.
};

struct DecodeContext {
  const Signature& signature;
  const ServerOptions& limits;
  Reservation& memory;  // Grows by the size of each input, before that is allocated.
  bool keeps_parameters = false;
};

// Parses the header kJsonLengthHeader. Throws InputError.
std::optional<size_t> read_json_length(std::optional<std::string_view> header);

// Never allocates more for a tensor than the body has data for. Throws InputError, HttpError
// and Overloaded.
Decoded decode_inference(std::string_view body, std::optional<size_t> json_length,
                         const DecodeContext& context);

}  // namespace jitney::protocol
