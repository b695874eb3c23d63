// The interfaces for text that the server speaks besides the Open Inference Protocol.
#pragma once

#include "jitney/request.h"

namespace jitney::protocol {

enum class TextApi : uint8_t {
  openai_models,
  openai_embeddings,
  cohere_rerank,
  tei_rerank,  // That of Hugging Face's text-embeddings-inference.
};

// std::nullopt if the request is for any other route.
std::optional<TextApi> text_api_of(const Request& request);

// Rewrites the body of an error_response() in the form that this interface's clients read.
void restate_error(TextApi api, Response& response);

}  // namespace jitney::protocol
