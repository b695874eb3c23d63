// Opens a model file, or says what it is instead. Nothing here unpickles.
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

// An archive of torch's that holds a model, and whose checksums hold. The file is opened once, so
// replacing it meanwhile does no harm.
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
