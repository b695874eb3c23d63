// What a model takes and returns, as a flat list of named values.
//
// A value is a tensor, a number, a string, or a list of numbers or strings. Other containers
// dissolve into their members: `state.0`, `batch.ids`. A result's members are named after its
// keys or fields, and otherwise `output` or `output_0`, `output_1`, ...
#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "jitney/ops.h"

namespace jitney {

// Fixed, or free and named. Free dimensions of one name have one size in a call.
struct Dim {
  std::optional<int64_t> size;
  std::string name;
};

// What is not known goes unchecked.
struct ValueSpec {
  std::string name;
  // As TorchScript writes it: "Tensor", "int", "List[str]". A list or dict of tensors whose
  // members are not known stays whole: "List[Tensor]".
  std::string type = "Tensor";
  std::optional<at::ScalarType> dtype;
  std::optional<std::vector<Dim>> shape;
  bool optional = false;
  // For an output of scores, the name of each class.
  std::vector<std::string> labels = {};

  [[nodiscard]] bool is_text() const { return type == "str" || type == "List[str]"; }
};

struct Signature {
  std::vector<ValueSpec> inputs, outputs;
};

// Where an input or output under another name goes, or comes from.
struct Alias {
  std::string target;
  // Its shape there, if that differs. Each -1 takes a free size, in order.
  std::optional<std::vector<int64_t>> shape = std::nullopt;
};

struct NamedValue {
  std::string name;
  c10::IValue value;
};
using NamedValues = std::vector<NamedValue>;

// "float32[batch, 3]"
JITNEY_API std::string to_string(const ValueSpec& spec);

// The extra files, for torch::jit::Module::save, that store a method's signature and example.
JITNEY_API std::map<std::string, std::string> extra_files(const std::string& method,
                                                          const Signature& signature,
                                                          const NamedValues& example);

}  // namespace jitney
