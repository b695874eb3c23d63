// A model's state between two calls, as one block of bytes. It begins with words that describe its
// values: their count, and then each value's kind with its number, length or sizes. The tensors'
// elements follow, each aligned to a cache line.
#pragma once

#include <functional>
#include <span>

#include "runtime/engine/program/value.h"

namespace jitney::engine::standalone {

struct StateLayout {
  explicit StateLayout(std::span<const Value> values);  // Throws a Refusal.

  // Of a block that has this layout.
  static std::span<const int64_t> words_in(const void* block) {
    const auto* words = static_cast<const int64_t*>(block);
    return {words, static_cast<size_t>(words[0])};
  }
  // The values that some words describe, with make_tensor's result for each tensor.
  static std::vector<Value> values_of(std::span<const int64_t> words,
                                      const std::function<Value(DType, const Dims&)>& make_tensor);

  std::vector<int64_t> words{0};
  std::vector<int64_t> offsets;  // Of each tensor, in bytes.
  int64_t bytes = 0;
};

// The block for values whose tensors are all constants.
std::vector<int64_t> state_block(std::span<const Value> values);

}  // namespace jitney::engine::standalone
