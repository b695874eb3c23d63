// Lets another runtime execute a file, while Model adds signatures, input checks, state and errors.
// The ONNX and AOTInductor backends are Programs, and the Python package supplies one for
// torch.export.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "jitney/signature.h"

namespace jitney {

struct ProgramInfo {
  std::vector<ValueSpec> inputs, outputs;  // Tensors, or lists of strings.
  // jitney reads the entries whose keys begin with "jitney"; docs/export.md describes them.
  std::map<std::string, std::string> metadata;
  std::vector<std::string> operators, warnings;
  int64_t weight_bytes = 0;
  std::string data_branch = {};  // As in ModelInfo.
  std::vector<std::string> optimizations = {};
  // How many of the last inputs are weights that a caller may replace. The signature omits them.
  size_t weight_inputs = 0;
  // If false, free dimensions with the same name need not have the same size.
  bool ties_dimensions = true;
  // If it names any state, the program takes `initial_state` after its inputs, and returns the next
  // state after its outputs.
  std::vector<std::string> state = {};
  c10::IValue initial_state = {};
  NamedValues example = {};  // Unless the metadata has one.
};

// A function from flat values to flat values, with no state of its own.
class JITNEY_API Program {
 public:
  virtual ~Program() = default;

  [[nodiscard]] virtual ProgramInfo describe() const = 0;

  // Takes a value for each input, or None for an optional one, and must leave them unchanged.
  // Results must share no memory with weights. Called from many threads at once.
  [[nodiscard]] virtual std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const = 0;

  // A TorchScript file with the same method, which runs in this program's place. It must exist for
  // as long as this object.
  [[nodiscard]] virtual std::optional<std::filesystem::path> as_torchscript() const {
    return std::nullopt;
  }
};

// Opens a file or folder whose format is "torch.export" or "pipeline". Throws the reason if it
// cannot.
using ProgramHost = std::function<std::unique_ptr<Program>(const std::filesystem::path& path,
                                                           const std::string& format)>;

}  // namespace jitney
