// Pads inputs of different lengths to one length, for a model whose mask hides the padding.
#pragma once

#include <map>

#include "jitney/model.h"

namespace jitney {

struct Padding {
  using Axes = std::vector<int64_t>;

  // Returns std::nullopt if these inputs must not be padded, since the check did not cover their
  // like: each row of the mask must keep some positions, and hide only those after them.
  [[nodiscard]] std::optional<int64_t> length_of(const NamedValues& inputs) const;
  [[nodiscard]] bool covers(int64_t length) const {
    return length >= shortest && length <= longest;
  }
  [[nodiscard]] bool is_length(const std::string& input, int64_t axis) const;
  // Concatenates the rows of one input of several requests, at this length.
  [[nodiscard]] at::Tensor concatenate(const std::string& input, at::TensorList parts,
                                       int64_t length) const;
  // Cuts each output that has a length down to this one.
  [[nodiscard]] c10::IValue trimmed(const c10::IValue& result, int64_t length) const;

  std::string mask;  // An input of the shape [batch, length].
  int hidden = 0;    // The mask's value for padding: 0 or 1. The other value keeps a position.
  std::map<std::string, Axes> inputs = {};  // The axes that have the mask's length.
  std::vector<Axes> outputs = {};           // The same, in the order of map_tensors().
  std::vector<std::string> unpadded = {};   // The other inputs that the check passed.
  int64_t shortest = 0, longest = 0;        // The range of lengths that was checked.
  // What a call costs besides its rows, in positions. More padding than this is not worth a call.
  int64_t call_cost = 0;
};

// A view of the first `length` positions along each of `axes`.
at::Tensor first_positions(at::Tensor tensor, const Padding::Axes& axes, int64_t length);

}  // namespace jitney
