// The options for loading a model, and what loading finds out about it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "jitney/error.h"
#include "jitney/program.h"
#include "jitney/signature.h"

namespace jitney {

enum class Precision : uint8_t { saved, bfloat16 };

struct LoadOptions {
  std::string device = "cpu";
  // Shared libraries that register the model's custom operators. They stay loaded.
  std::vector<std::filesystem::path> op_libraries;
  // The method to call, such as "encode" or "encoder.forward". By default `forward`, or else the
  // only method. If there are several and no `forward`, calls are refused until Model::method()
  // picks one.
  std::string method;
  // The size of ONNX Runtime's thread pool, which is fixed on loading. By default it is torch's
  // number of threads, capped by the thread budget. Once the pools of the loaded models hold twice
  // that budget, and at least 8 threads, further models share one pool of the budget's size.
  std::optional<int> threads = std::nullopt;
  // Runs the formats that need Python: torch.export programs, and folders from `jitney split`.
  ProgramHost host = nullptr;
  // If false, a TorchScript graph runs unchanged, without jitney's optimization passes.
  bool optimize = true;
  // Loading a .pt2 file runs code from it. If false, such a file is refused whatever its name, and
  // an optimized folder that holds one runs its original.
  bool allow_native_code = true;
  // bfloat16 rounds the operands of a TorchScript model's linear layers, convolutions and
  // attention. Where that is not possible, the model runs as saved, with a warning.
  Precision precision = Precision::saved;
};

struct ModelInfo {
  // "torchscript", "onnx", "torch.export", "aotinductor", "jitney" or "pipeline"
  std::string format;
  std::vector<std::string> methods;
  std::vector<std::string> operators;  // The operators that the methods use in eval mode, sorted.
  std::vector<std::string> state;      // Attributes that a call may write to.
  std::vector<std::string> warnings;
  int64_t weight_bytes = 0;
  // The first operator whose control flow or output size may depend on the inputs' values, which
  // rules batching out. Empty if there is none.
  std::string data_branch;
  // Human-readable notes on what loading did to speed the model up, or why it did nothing.
  std::vector<std::string> optimizations = {};
  // With bfloat16: the largest relative error that a check has measured, on the stored example or
  // on a first call. Absent before that, and if the model runs as saved.
  std::optional<double> precision_error = std::nullopt;
};

// Chooses the libonnxruntime.so (1.22 or later) that the first ONNX file will load, such as the one
// in the onnxruntime wheel's folder `capi`. By default it is the library that jitney's build found,
// or else libonnxruntime.so.1 on the loader's path. Once a library is loaded, this has no effect.
JITNEY_API void set_onnxruntime_library(const std::filesystem::path& path);

// Returns the extra files that store a method's signature and example. Pass them to
// torch::jit::Module::save.
JITNEY_API std::map<std::string, std::string> extra_files(const std::string& method,
                                                          const Signature& signature,
                                                          const NamedValues& example);

}  // namespace jitney
