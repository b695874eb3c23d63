// Reaches libjitney_onnx, which a build that found ONNX Runtime puts beside libjitney.
#pragma once

#include "jitney/program.h"

namespace jitney::onnx {

// Throws LoadError.
std::unique_ptr<Program> open(const std::filesystem::path& path, const std::string& device,
                              int threads);

// The library's one entry, with the arguments above.
extern "C" JITNEY_API Program* jitney_open_onnx(const char* path, const char* device, int threads);

}  // namespace jitney::onnx
