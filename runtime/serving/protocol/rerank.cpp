// The rerank routes, in Cohere's form and in that of text-embeddings-inference.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/serving/protocol/text_tasks.h"
#include "runtime/serving/servables/endpoint.h"

namespace jitney::protocol {
namespace {

std::vector<std::string_view> read_documents(const Fields& fields, const char* key) {
  const json::array& given = fields.get(key, json::kind::array).get_array();
  if (given.empty()) fields.refuse("has no '", key, "'; send one or more");
  serving::check_text_count(given.size());
  std::vector<std::string_view> documents;
  for (const json::value& document : given) {
    const json::value& text =
        document.is_object() ? Fields(document, "each document").get("text", json::kind::string)
                             : document;
    if (!text.is_string()) fields.refuse("has '", key, "' that are not strings");
    documents.emplace_back(text.get_string());
  }
  return documents;
}

// Options that would change the scores must not be ignored.
void refuse_unsupported(const Fields& fields) {
  const json::value* ranked = fields.find("rank_fields", json::kind::array);
  if (ranked != nullptr && *ranked != json::array({json::string("text")})) {
    fields.refuse("has 'rank_fields', and only 'text' is ranked; send each document as one string");
  }
  if (fields.count("max_chunks_per_doc").value_or(1) != 1) {
    fields.refuse("has 'max_chunks_per_doc', and documents are not split; send them in parts");
  }
  const json::value* side = fields.find("truncation_direction", json::kind::string);
  if (side != nullptr && *side != "right" && *side != "Right") {
    fields.refuse("has a 'truncation_direction' other than 'right', which is the only one");
  }
}

}  // namespace

bool is_reranker(const Model& model) {
  if (model.text_input() == nullptr) return false;
  const std::vector<ValueSpec>& outputs = model.text_input()->model().signature().outputs;
  if (outputs.empty()) return false;
  const std::vector<Dim> shape = outputs.front().shape.value_or(std::vector<Dim>());
  return shape.size() == 1 || (shape.size() == 2 && shape.back().size == 1);
}

TextTask read_rerank(const json::value& body, const Model& model, TextApi api) {
  const Fields fields(body, "the request");
  const bool is_cohere = api == TextApi::cohere_rerank;
  refuse_unsupported(fields);
  Texts given;
  given.texts.emplace_back(fields.get("query", json::kind::string).get_string());
  given.pairs = read_documents(fields, is_cohere ? "documents" : "texts");
  given.truncate = fields.optional_flag("truncate");
  given.max_pair_tokens = fields.count("max_tokens_per_doc");
  const int64_t count = std::ssize(given.pairs);
  const int64_t top = std::min(fields.count("top_n").value_or(count), count);
  if (top < 1 || given.max_pair_tokens == 0) {
    fields.refuse("has a 'top_n' or a 'max_tokens_per_doc' of 0; use 1 or more");
  }
  const bool is_raw = fields.flag("raw_scores", false);
  std::vector<std::string> echoed;
  if (fields.flag(is_cohere ? "return_documents" : "return_text", false)) {
    for (const std::string_view document : given.pairs) echoed.push_back(quote(document));
  }

  TextTask task;
  task.texts = model.text_input()->encode(given);
  task.reply_bytes = 512 + 96 * count;
  for (const std::string& document : echoed) task.reply_bytes += 2 * document.size();
  task.reply = [=, echoed = std::move(echoed)](const std::string&, const at::Tensor& output) {
    const auto* logits = output.const_data_ptr<float>();
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-logits[i], i); });
    order.resize(top);
    std::string reply = is_cohere ? R"({"results":[)" : "[";
    for (const int64_t i : order) {
      const double score = is_raw ? logits[i] : 1 / (1 + std::exp(-double{logits[i]}));
      reply.append(i == order.front() ? "" : ",").append(R"({"index":)").append(std::to_string(i));
      reply.append(is_cohere ? R"(,"relevance_score":)" : R"(,"score":)");
      reply.append(json::serialize(json::value(score)));
      if (!echoed.empty()) {
        reply.append(is_cohere ? R"(,"document":{"text":)" : R"(,"text":)").append(echoed[i]);
        reply.append(is_cohere ? "}" : "");
      }
      reply += '}';
    }
    reply += is_cohere ? "]}" : "]";
    return reply;
  };
  return task;
}

}  // namespace jitney::protocol
