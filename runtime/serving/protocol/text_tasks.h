// What a request for embeddings or for a ranking asks for, and the reply that it gets.
#pragma once

#include "runtime/model/text_input.h"
#include "runtime/serving/protocol/fields.h"
#include "runtime/serving/protocol/memory.h"
#include "runtime/serving/protocol/text_api.h"

namespace jitney::protocol {

struct TextTask {
  std::vector<Tokens> texts;
  // Takes the model's name and its first output, as contiguous float32 with a row for each text.
  std::function<std::string(const std::string& model, const at::Tensor& output)> reply;
  size_t reply_bytes = 0;  // An upper bound.
};

// The size of a text model's embeddings, or std::nullopt if it returns something else.
std::optional<int64_t> embedding_size(const Model& model);
// Whether it takes text, and returns one score for each pair.
bool is_reranker(const Model& model);

// These take a model that passes the test above. They throw InputError.
TextTask read_embeddings(const json::value& body, const Model& model);
TextTask read_rerank(const json::value& body, const Model& model, TextApi api);

}  // namespace jitney::protocol
