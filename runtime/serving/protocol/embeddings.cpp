// OpenAI's /v1/embeddings.
#include <boost/beast/core/detail/base64.hpp>
#include <charconv>
#include <cmath>

#include "runtime/serving/protocol/text_tasks.h"
#include "runtime/serving/servables/endpoint.h"

namespace jitney::protocol {
namespace {

Tokens read_ids(const Fields& fields, const json::array& given, const TextInput& text,
                std::optional<bool> truncate) {
  std::vector<int32_t> ids;
  ids.reserve(given.size());
  for (const json::value& id : given) {
    if (!id.is_int64() || id.get_int64() < 0 || id.get_int64() > INT32_MAX) {
      fields.refuse("has an 'input' with a token id that is not an integer from 0 up");
    }
    ids.push_back(static_cast<int32_t>(id.get_int64()));
  }
  return text.adopt(ids, truncate);
}

std::vector<Tokens> read_input(const Fields& fields, const json::value* input,
                               const TextInput& text) {
  const std::optional<bool> truncate = fields.optional_flag("truncate");
  if (input != nullptr && input->is_string()) {
    return text.encode({.texts = {input->get_string()}, .truncate = truncate});
  }
  if (input == nullptr || !input->is_array() || input->get_array().empty()) {
    fields.refuse("needs 'input', a string or a list of one or more strings");
  }
  const json::array& items = input->get_array();
  if (items.front().is_number()) return {read_ids(fields, items, text, truncate)};
  serving::check_text_count(items.size());
  Texts given{.texts = {}, .truncate = truncate};
  std::vector<Tokens> adopted;
  for (const json::value& item : items) {
    if (item.kind() != items.front().kind() || !(item.is_string() || item.is_array())) {
      fields.refuse("has an 'input' whose items are not all strings, or all lists of token ids");
    }
    if (item.is_string()) given.texts.emplace_back(item.get_string());
    if (item.is_array()) adopted.push_back(read_ids(fields, item.get_array(), text, truncate));
  }
  return adopted.empty() ? text.encode(given) : adopted;
}

void append_vector(std::string& body, std::span<const float> values, bool as_base64) {
  if (as_base64) {
    namespace base64 = boost::beast::detail::base64;
    const size_t start = (body += '"').size();
    body.resize(start + base64::encoded_size(values.size_bytes()));
    base64::encode(&body[start], values.data(), values.size_bytes());
    body += '"';
    return;
  }
  char digits[32];
  for (const float& value : values) {
    body += &value == values.data() ? '[' : ',';
    body.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
  }
  body += ']';
}

}  // namespace

std::optional<int64_t> embedding_size(const Model& model) {
  if (model.text_input() == nullptr) return std::nullopt;
  const std::vector<ValueSpec>& outputs = model.text_input()->model().signature().outputs;
  if (outputs.empty()) return std::nullopt;
  const ValueSpec& first = outputs.front();
  if (!first.labels.empty() || !first.shape || first.shape->size() != 2) return std::nullopt;
  const bool has_floats = first.dtype && c10::isFloatingType(*first.dtype);
  return has_floats && first.shape->back().size > 1 ? first.shape->back().size : std::nullopt;
}

TextTask read_embeddings(const json::value& body, const Model& model) {
  const Fields fields(body, "the request");
  const int64_t full_size = embedding_size(model).value_or(0);
  const int64_t size = fields.count("dimensions").value_or(full_size);
  if (size < 1 || size > full_size) {
    fields.refuse("asks for ", size, " dimensions; use 1 to ", full_size);
  }
  const json::value* format = fields.find("encoding_format", json::kind::string);
  const bool as_base64 = format != nullptr && *format == "base64";
  if (format != nullptr && !as_base64 && *format != "float") {
    fields.refuse("has an 'encoding_format' other than 'float' and 'base64'");
  }

  TextTask task;
  task.texts = read_input(fields, body.get_object().if_contains("input"), *model.text_input());
  size_t tokens = 0;
  for (const Tokens& text : task.texts) tokens += text.size();
  task.reply_bytes = 512 + task.texts.size() * (64 + size * (as_base64 ? 6 : 16));
  task.reply = [=](const std::string& name, const at::Tensor& output) {
    at::Tensor vectors = output;
    if (size < full_size) {
      vectors = output.narrow(1, 0, size);
      vectors = vectors.div(vectors.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12)).contiguous();
    }
    std::string reply = R"({"object":"list","data":[)";
    for (int64_t i = 0; i < vectors.size(0); ++i) {
      reply.append(i > 0 ? "," : "").append(R"({"object":"embedding","index":)");
      reply.append(std::to_string(i)).append(R"(,"embedding":)");
      append_vector(reply, {vectors.const_data_ptr<float>() + i * size, static_cast<size_t>(size)},
                    as_base64);
      reply += '}';
    }
    const std::string count = std::to_string(tokens);
    reply.append(R"(],"model":)").append(quote(name)).append(R"(,"usage":{"prompt_tokens":)");
    reply.append(count).append(R"(,"total_tokens":)").append(count).append("}}");
    return reply;
  };
  return task;
}

}  // namespace jitney::protocol
