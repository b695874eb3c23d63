// A method as the engine receives it: a tree of blocks, whose instructions are named after
// TorchScript's operators. It holds no sizes or dtypes, so one program serves every call.
#pragma once

#include "runtime/engine/program/value.h"

namespace jitney::engine {

struct Instruction;
struct Lowering;

// Values are referred to by their slots. Each slot is assigned by one instruction or block.
struct Block {
  std::vector<int> parameters;
  std::vector<Instruction> instructions;
  std::vector<int> results;
};

struct Instruction {
  enum class Kind : uint8_t { operation, branch, loop };

  int id;  // The host's number for it.
  Kind kind = Kind::operation;
  std::vector<int> inputs = {}, outputs = {};
  // As in TorchScript's prim::If and prim::Loop.
  std::vector<Block> blocks = {};

  const Lowering* lowering = nullptr;
  // If set, why the host must always run it.
  const char* refusal = nullptr;
  // Whether the host may compute it ahead of time, if its inputs are known.
  bool is_foldable = false;
  // It overwrites its first input, which nothing else can see. So it counts as pure.
  bool is_in_place = false;
  // Something observes the strides of its result, which must therefore be the host's own.
  bool keeps_strides = false;
};

struct Slot {
  std::optional<Value> constant;
  // The position, in the block that assigns it, of the last instruction that reads it. The block's
  // results count as one past the end.
  int last_use = -1;
};

struct Program {
  Block body;
  std::vector<Slot> slots;
};

}  // namespace jitney::engine
