// Describes an ONNX file as a Program: its inputs, outputs, operators and weights.
#pragma once

#include "jitney/program.h"

namespace jitney::onnx {

struct Description {
  ProgramInfo info;
  // The shape that the graph declares for each input, with -1 for a free size.
  std::vector<std::vector<int64_t>> input_shapes;
};

// Throws LoadError if the file is damaged, or has an input or output that jitney cannot exchange.
Description describe_file(const std::filesystem::path& path);

}  // namespace jitney::onnx
