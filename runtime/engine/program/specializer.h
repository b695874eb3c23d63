// Turns a run of a program's instructions into a graph, for the sizes of one call.
//
// It interprets the instructions on values that are partly known. Arithmetic on sizes, lists,
// branches on sizes and tensors that follow from constants are computed on the spot, and leave no
// trace. Operations on the other tensors become nodes. The run ends before the first instruction
// that allows neither. The host runs that one, and then asks for the next segment.
#pragma once

#include <span>

#include "runtime/engine/program/program.h"

namespace jitney::engine {

// Each function may throw a Refusal.
class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  virtual ~Host() = default;

  // A value that was assigned before the segment. Its tensors become input nodes. The segment is
  // valid for every call on which what was read is the same.
  virtual Value read(int slot, Graph& graph) = 0;
  // The outputs of an instruction. A tensor whose elements are not known may get any.
  virtual std::vector<Value> evaluate(const Instruction& instruction,
                                      std::span<const Value> inputs) = 0;
};

struct Specialization {
  Graph graph;                    // Its outputs are the computed tensors in `results`.
  size_t end;                     // The position of the first instruction that it does not cover.
  const char* refusal = nullptr;  // Why not, unless that is the end of the block.
  // The slots that are used from `end` on.
  std::vector<std::pair<int, Value>> results;
};

std::unique_ptr<Specialization> specialize(const Program& program, const Block& block, size_t begin,
                                           Host& host);

}  // namespace jitney::engine
