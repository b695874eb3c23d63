#include "runtime/model/text_input.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/model/padding_check.h"

namespace jitney {
namespace {

using TokenSource = Token::Source;

// Tokenizing takes a hundred times a text's size in memory, so only this much of a text is read for
// each token that the model takes. Prose has about 5 bytes a token.
constexpr size_t kMaxBytesPerToken = 128;
// A larger group is no faster, and takes more memory.
constexpr int64_t kMaxGroupTokens = 2048;

constexpr const char* kHowToTruncate =
    "; send it in parts, or have it cut with the option `truncate`";

int64_t count_from(const Tokens& tokens, TokenSource source) {
  return std::ranges::count(tokens, source, &Token::source);
}

void keep_first(Tokens& tokens, TokenSource source, int64_t count) {
  std::erase_if(tokens, [&](const Token& token) { return token.source == source && count-- <= 0; });
}

// At most `bytes` bytes, up to the end of a character.
std::string_view utf8_prefix(std::string_view text, size_t bytes) {
  while (bytes > 0 && bytes < text.size() && (text[bytes] & 0xC0) == 0x80) --bytes;
  return text.substr(0, bytes);
}

// Divides lengths in falling order into the groups that cost least, and returns where each ends. A
// group costs one call, and its first length for each of its rows.
std::vector<size_t> cheapest_groups(const std::vector<int64_t>& lengths, const Padding* padding) {
  const size_t count = lengths.size();
  std::vector<int64_t> cost(count + 1, 0);  // Of the texts from this one on.
  std::vector<size_t> next(count);
  for (size_t first = count; first-- > 0;) {
    const int64_t length = lengths[first];
    cost[first] = INT64_MAX;
    for (size_t end = first + 1;; ++end) {
      const int64_t positions = static_cast<int64_t>(end - first) * length;
      const int64_t total = (padding != nullptr ? padding->call_cost : 0) + positions + cost[end];
      if (total <= cost[first]) cost[first] = total, next[first] = end;
      if (padding == nullptr || end == count || positions + length > kMaxGroupTokens) break;
      const bool may_pad = padding->covers(length) && padding->covers(lengths[end]);
      if (lengths[end] != length && !may_pad) break;
    }
  }
  std::vector<size_t> ends;
  for (size_t at = 0; at < count; at = next[at]) ends.push_back(next[at]);
  return ends;
}

std::vector<at::Tensor> tensors_of(const c10::IValue& result) {
  std::vector<at::Tensor> tensors;
  map_tensors(result, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// The axes of an output that have the name of the inputs' length.
Padding::Axes token_axes(const Signature& signature, size_t output) {
  const std::optional<std::vector<Dim>>& input = signature.inputs.front().shape;
  const std::optional<std::vector<Dim>>& shape = signature.outputs.at(output).shape;
  Padding::Axes axes;
  for (int64_t axis = 1; input && shape && axis < std::ssize(*shape); ++axis) {
    const Dim& dim = (*shape)[axis];
    if (!dim.size && dim.name == input->back().name) axes.push_back(axis);
  }
  return axes;
}

}  // namespace

TextInput::TextInput(Model model, TextSettings settings, std::shared_ptr<const Tokenizer> tokenizer)
    : model_(std::move(model)), settings_(std::move(settings)), tokenizer_(std::move(tokenizer)) {
  const std::string names = join_names(model_.signature().inputs);
  if (model_.stateful() || names != "input_ids, attention_mask, token_type_ids" ||
      model_.signature().inputs.front().shape.value_or(std::vector<Dim>()).size() != 2) {
    fail<LoadError>("its stored tokenizer does not fit its inputs (", names,
                    "); make the file again with jitney prepare");
  }
}

const c10::FunctionSchema& TextInput::schema() {
  static const c10::FunctionSchema schema = [] {
    const c10::TypePtr texts = c10::ListType::ofStrings();
    const auto optional = [](const char* name, const c10::TypePtr& type) {
      return c10::Argument(name, c10::OptionalType::create(type), std::nullopt, c10::IValue());
    };
    return c10::FunctionSchema("forward", "",
                               {c10::Argument("text", texts), optional("text_pair", texts),
                                optional("truncate", c10::BoolType::get())},
                               {c10::Argument("", c10::TensorType::get())});
  }();
  return schema;
}

Texts TextInput::texts_in(const std::vector<c10::IValue>& arguments) {
  Texts given;
  for (const c10::IValue& text : arguments[0].toListRef()) {
    given.texts.emplace_back(text.toStringRef());
  }
  if (!arguments[1].isNone()) {
    for (const c10::IValue& text : arguments[1].toListRef()) {
      given.pairs.emplace_back(text.toStringRef());
    }
    if (given.pairs.empty()) fail<InputError>("input 'text_pair' is empty; give one or more texts");
  }
  given.truncate = arguments[2].toOptional<bool>();
  return given;
}

Signature TextInput::signature() const {
  const std::vector<Dim> rows{{std::nullopt, "batch"}};
  return {{{"text", "List[str]", std::nullopt, rows},
           {"text_pair", "List[str]", std::nullopt, rows, /*optional=*/true},
           {"truncate", "bool", at::kBool, std::vector<Dim>(), /*optional=*/true}},
          model_.signature().outputs};
}

std::vector<Tokens> TextInput::encode(const Texts& given) const {
  const bool has_pairs = !given.pairs.empty();
  const size_t count = has_pairs ? given.pairs.size() : given.texts.size();
  if (given.texts.empty()) fail<InputError>("there is no text; give one or more");
  if (given.texts.size() != count && given.texts.size() != 1) {
    fail<InputError>("'text' has ", given.texts.size(), " texts and 'text_pair' has ", count,
                     "; give one text for all pairs, or one for each");
  }
  const bool truncate = given.truncate.value_or(settings_.truncate || given.max_pair_tokens);
  const size_t max_bytes = kMaxBytesPerToken * settings_.max_tokens;
  std::vector<Tokens> all(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string subject = (has_pairs ? "pair " : "text ") + std::to_string(i);
    const std::string_view text = given.texts[given.texts.size() == 1 ? 0 : i];
    const std::string_view pair = has_pairs ? given.pairs[i] : "";
    const auto refuse_size = [&](std::string_view whole, const char* advice) {
      fail<InputError>(subject, " has ", whole.size(), " bytes, and the model takes at most ",
                       settings_.max_tokens, " tokens in ", max_bytes, " bytes", advice);
    };
    for (const std::string_view part : {text, pair}) {
      if (part.size() > max_bytes && !truncate) refuse_size(part, kHowToTruncate);
      if (!is_utf8(part)) fail<InputError>(subject, " is not valid UTF-8; encode it as UTF-8");
    }
    Tokens& tokens = all[i] =
        tokenizer_->encode(settings_.prompt + std::string(utf8_prefix(text, max_bytes)),
                           has_pairs ? std::optional(utf8_prefix(pair, max_bytes)) : std::nullopt);
    // The part that was not read must be one that truncation would have removed.
    for (const auto& [part, source] :
         {std::pair(text, TokenSource::text), std::pair(pair, TokenSource::text_pair)}) {
      if (part.size() > max_bytes && count_from(tokens, source) <= settings_.max_tokens) {
        refuse_size(part, "; remove the blank space or the very long words at its start");
      }
    }
    if (given.max_pair_tokens) keep_first(tokens, TokenSource::text_pair, *given.max_pair_tokens);
    fit(tokens, truncate, subject);
  }
  return all;
}

Tokens TextInput::adopt(std::span<const int32_t> ids, std::optional<bool> truncate) const {
  const Tokens frame = tokenizer_->encode("a", std::nullopt);
  Tokens tokens;
  for (const int32_t id : ids) tokens.push_back({id, 0, TokenSource::text});
  const auto match_specials = [](auto expected, const auto& expected_end, auto token,
                                 const auto& end) {
    for (; expected != expected_end && expected->source == TokenSource::special; ++expected) {
      if (token == end || token->id != expected->id) {
        fail<InputError>(
            "the token ids lack this model's special tokens, so another tokenizer made them; send "
            "the text itself (in LangChain, pass check_embedding_ctx_length=False)");
      }
      *token++ = *expected;
    }
  };
  match_specials(frame.begin(), frame.end(), tokens.begin(), tokens.end());
  match_specials(frame.rbegin(), frame.rend(), tokens.rbegin(), tokens.rend());
  fit(tokens, truncate.value_or(settings_.truncate), "a list of ids");
  return tokens;
}

void TextInput::fit(Tokens& tokens, bool truncate, const std::string& subject) const {
  if (tokens.empty()) fail<InputError>(subject, " has no tokens; send some text");
  if (std::ssize(tokens) > settings_.max_tokens && truncate) {
    // As the strategy `longest_first` of the tokenizers library: the shorter text keeps up to half
    // of the room, and the longer one gets the rest.
    const int64_t room = settings_.max_tokens - count_from(tokens, TokenSource::special);
    TokenSource shorter = TokenSource::text, longer = TokenSource::text_pair;
    if (count_from(tokens, shorter) > count_from(tokens, longer)) std::swap(shorter, longer);
    keep_first(tokens, shorter, room / 2);
    keep_first(tokens, longer, room - count_from(tokens, shorter));
  }
  if (std::ssize(tokens) > settings_.max_tokens) {
    fail<InputError>(subject, " has ", tokens.size(), " tokens, and the model takes at most ",
                     settings_.max_tokens, kHowToTruncate);
  }
  tokens.shrink_to_fit();
}

const Padding* TextInput::padding() const {
  const std::scoped_lock lock(checking_);
  if (!is_checked_) padding_ = find_padding(model_, model_.example());
  is_checked_ = true;
  const bool is_usable = padding_ && padding_->mask == "attention_mask" && padding_->hidden == 0;
  return is_usable ? &*padding_ : nullptr;
}

// The first text is the longest.
c10::IValue TextInput::run_padded(std::span<const Tokens* const> texts) const {
  const int64_t length = std::ssize(*texts.front());
  const auto column = [&](const auto& value_of) {
    at::Tensor tensor = at::detail::empty_cpu({std::ssize(texts), length}, at::kLong);
    auto* at = tensor.mutable_data_ptr<int64_t>();
    for (const Tokens* tokens : texts) {
      at = std::fill_n(std::ranges::transform(*tokens, at, value_of).out,
                       length - std::ssize(*tokens), 0);
    }
    return tensor;
  };
  return model_.call(
      {column(&Token::id), column([](const Token&) { return 1; }), column(&Token::type)});
}

c10::IValue TextInput::call(const std::vector<c10::IValue>& arguments) const {
  const std::vector<Tokens> encoded = encode(texts_in(arguments));
  std::vector<const Tokens*> texts;
  texts.reserve(encoded.size());
  for (const Tokens& tokens : encoded) texts.push_back(&tokens);
  return run(texts);
}

c10::IValue TextInput::run(std::span<const Tokens* const> texts) const {
  if (texts.size() == 1) return run_padded(texts);
  std::vector<int64_t> order(texts.size()), lengths;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-std::ssize(*texts[i]), i); });
  std::vector<const Tokens*> sorted;
  for (const int64_t i : order) lengths.push_back(std::ssize(*sorted.emplace_back(texts[i])));

  c10::IValue result;
  size_t first = 0;
  for (const size_t end : cheapest_groups(lengths, padding())) {
    const c10::IValue group = run_padded(std::span(sorted).subspan(first, end - first));
    if (first == 0) {
      result = map_tensors(group, [&](const at::Tensor& part) {
        std::vector<int64_t> shape = part.sizes().vec();
        shape.at(0) = std::ssize(texts);
        return at::zeros(shape, part.options());
      });
    }
    const std::vector<at::Tensor> parts = tensors_of(group), wholes = tensors_of(result);
    for (size_t output = 0; output < wholes.size(); ++output) {
      const Padding::Axes axes = token_axes(model_.signature(), output);
      for (size_t i = first; i < end; ++i) {
        const at::Tensor row = parts.at(output).narrow(0, static_cast<int64_t>(i - first), 1);
        first_positions(wholes[output].narrow(0, order[i], 1), axes, lengths[i])
            .copy_(first_positions(row, axes, lengths[i]));
      }
    }
    first = end;
  }
  return result;
}

}  // namespace jitney
