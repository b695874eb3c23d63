#include "runtime/engine/standalone/state.h"

#include <bit>
#include <cstring>

#include "ops/kernels/isa/sizes.h"
#include "runtime/engine/program/lowering.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/known.h"

namespace jitney::engine::standalone {
namespace {

enum StateKind : uint8_t { kNone, kFlag, kInteger, kReal, kList, kTensor };

void append_words(const Value& value, std::vector<int64_t>& words) {
  require(!std::holds_alternative<std::string>(value), "its state holds text");
  if (const auto* flag = std::get_if<bool>(&value)) {
    words.insert(words.end(), {kFlag, *flag ? 1 : 0});
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    words.insert(words.end(), {kInteger, *integer});
  } else if (const auto* real = std::get_if<double>(&value)) {
    words.insert(words.end(), {kReal, std::bit_cast<int64_t>(*real)});
  } else if (const auto* list = std::get_if<ListPtr>(&value)) {
    words.insert(words.end(), {kList, std::ssize((*list)->items)});
    for (const Value& item : (*list)->items) append_words(item, words);
  } else if (is_tensor(value)) {
    const Dims& sizes = Arguments::sizes_of(value);
    words.insert(words.end(),
                 {kTensor, sizes.size(), static_cast<int64_t>(Arguments::dtype_of(value))});
    words.insert(words.end(), sizes.begin(), sizes.end());
  } else {
    words.insert(words.end(), {kNone, 0});
  }
}

Value take_value(const int64_t*& next, const std::function<Value(DType, const Dims&)>& make_tensor,
                 bool is_nested) {
  const int64_t kind = *next++;
  const int64_t detail = *next++;
  if (kind == kFlag) return detail != 0;
  if (kind == kInteger) return detail;
  if (kind == kReal) return std::bit_cast<double>(detail);
  if (kind == kNone) return {};
  if (kind == kTensor) {
    next += 1 + detail;
    return make_tensor(static_cast<DType>(next[-1 - detail]), {next - detail, next});
  }
  auto list = std::make_shared<List>(List{{}, is_nested});
  for (int64_t i = 0; i < detail; ++i) list->items.push_back(take_value(next, make_tensor, true));
  return list;
}

}  // namespace

StateLayout::StateLayout(std::span<const Value> values) {
  constexpr int64_t kLine = 64;
  for (const Value& value : values) append_words(value, words);
  words[0] = std::ssize(words);
  bytes = round_up(words[0] * int64_t{sizeof(int64_t)}, kLine);
  for (const Value& value : values) {
    for_each_tensor(value, [&](const Value& x) {
      offsets.push_back(bytes);
      bytes += round_up(bytes_of(Arguments::dtype_of(x), Arguments::sizes_of(x)), kLine);
    });
  }
}

std::vector<Value> StateLayout::values_of(
    std::span<const int64_t> words, const std::function<Value(DType, const Dims&)>& make_tensor) {
  std::vector<Value> values;
  for (const int64_t* next = words.data() + 1; next != words.data() + words.size();) {
    values.push_back(take_value(next, make_tensor, false));
  }
  return values;
}

std::vector<int64_t> state_block(std::span<const Value> values) {
  const StateLayout layout(values);
  std::vector<int64_t> block = layout.words;
  block.resize(layout.bytes / sizeof(int64_t));
  auto offset = layout.offsets.begin();
  for (const Value& value : values) {
    for_each_tensor(value, [&](const Value& x) {
      const Constant& tensor = *std::get<ConstantPtr>(x);
      std::memcpy(reinterpret_cast<char*>(block.data()) + *offset++, tensor.read(),
                  bytes_of(tensor.dtype, tensor.sizes));
    });
  }
  return block;
}

}  // namespace jitney::engine::standalone
