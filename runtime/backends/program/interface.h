// How a flat program's inputs and outputs make up a method. docs/export.md has the format.
#pragma once

#include <ATen/core/function_schema.h>

#include "jitney/program.h"
#include "runtime/backends/metadata.h"

namespace jitney::program {

constexpr const char* kInterfaceKey = "jitney.interface";

// An output that is fed back as an input of the next call.
struct StateSlot {
  std::string name;
  size_t input, output;
  c10::IValue initial;
};

// Builds a result from the program's outputs.
using Builder = std::function<c10::IValue(const std::vector<c10::IValue>&)>;

struct Interface {
  c10::FunctionSchema schema;
  StoredMethod declared;
  std::map<std::string, size_t> inputs;      // The program's input for each flat name.
  std::map<std::string, c10::IValue> fixed;  // Inputs whose value was fixed at export.
  std::vector<StateSlot> state;
  Builder result;
  // True if the program has no jitney metadata. Its inputs are then the arguments, and the result
  // is its only output or a tuple of its outputs.
  bool plain = false;
};

// Throws LoadError.
Interface interface_of(const ProgramInfo& program);

}  // namespace jitney::program
