// Opens a model file, or says what it is instead. Nothing here unpickles.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace caffe2::serialize {
class PyTorchStreamReader;
class ReadAdapterInterface;
}  // namespace caffe2::serialize

namespace jitney {

// A TorchScript archive whose checksums hold. The file is opened once, so replacing it meanwhile
// does no harm.
class Archive {
 public:
  // Throws LoadError.
  explicit Archive(const std::filesystem::path& path);
  ~Archive();

  [[nodiscard]] std::optional<std::string> extra_file(const std::string& name) const;
  [[nodiscard]] const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& file() const {
    return file_;
  }

 private:
  std::shared_ptr<caffe2::serialize::ReadAdapterInterface> file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
};

}  // namespace jitney
