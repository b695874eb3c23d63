// Lets another engine run a file behind Model's signatures, checks, state and errors. The Python
// package reaches ONNX Runtime and torch.export in this way.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "jitney/signature.h"

namespace jitney {

struct ProgramInfo {
  std::vector<ValueSpec> inputs, outputs;  // Tensors, or lists of strings.
  // The entries that begin with "jitney" are read; docs/export.md describes them.
  std::map<std::string, std::string> metadata;
  std::vector<std::string> operators, warnings;
  int64_t weight_bytes = 0;
  std::string data_branch = {};  // As in ModelInfo.
};

// A function from flat values to flat values, with no state of its own.
class JITNEY_API Program {
 public:
  virtual ~Program() = default;

  [[nodiscard]] virtual ProgramInfo describe() const = 0;

  // Takes a value for each input, or None for an optional one, and leaves them unchanged. Results
  // share no memory with weights. Is called from many threads at once.
  [[nodiscard]] virtual std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const = 0;
};

// Opens what has the format "onnx", "torch.export" or "pipeline". Throws the reason if it cannot.
using ProgramHost = std::function<std::unique_ptr<Program>(const std::filesystem::path& path,
                                                           const std::string& format)>;

}  // namespace jitney
