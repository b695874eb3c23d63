// Tells a model file's format from its content, or explains what the file is instead. Nothing here
// unpickles.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace caffe2::serialize {
class PyTorchStreamReader;
class ReadAdapterInterface;
}  // namespace caffe2::serialize

namespace jitney {

// Where an AOTInductor package keeps its models.
constexpr std::string_view kCompiledFolder = "data/aotinductor/";

// Throws LoadError if the file cannot be read.
bool is_onnx(const std::filesystem::path& path);
// Whether `jitney compile` wrote it. Throws likewise.
bool is_compiled(const std::filesystem::path& path);

// A zip archive that torch wrote, which holds a model and passes its checksums. The file is opened
// once, so replacing it during the load does no harm.
class Archive {
 public:
  enum class Kind : uint8_t { torchscript, exported_program, compiled_package };

  // Throws LoadError.
  explicit Archive(const std::filesystem::path& path);
  ~Archive();

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] std::vector<std::string> records() const;
  [[nodiscard]] std::optional<std::string> record(const std::string& name) const;
  [[nodiscard]] const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& file() const {
    return file_;
  }

 private:
  std::shared_ptr<caffe2::serialize::ReadAdapterInterface> file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
  Kind kind_ = Kind::torchscript;
};

}  // namespace jitney
