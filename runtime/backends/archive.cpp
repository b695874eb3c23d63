#include "runtime/backends/archive.h"

#include <caffe2/serialize/file_adapter.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <fstream>

#include "jitney/error.h"
#include "runtime/backends/checksums.h"
#include "runtime/common/text.h"
#include "runtime/engine/standalone/container.h"

namespace jitney {
namespace {

using caffe2::serialize::PyTorchStreamReader;

constexpr const char* kHowToSave =
    "build the model in Python, load its weights, and write it with "
    "jitney.save(model, 'model.pt', example_inputs=(x,)) or torch.jit.save";

std::string first_bytes(const std::filesystem::path& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) fail<LoadError>(error.message(), "; check the path");
  if (!std::filesystem::is_regular_file(status)) {
    fail<LoadError>("it is ", std::filesystem::is_directory(status) ? "a folder" : "not a file",
                    "; pass the model's .pt file");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) fail<LoadError>("it cannot be read; check its permissions");
  std::string bytes(64, '\0');
  file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  bytes.resize(file.gcount());
  return bytes;
}

[[noreturn]] void refuse_other_format(std::string_view start) {
  if (start.empty()) fail<LoadError>("the file is empty; copy or save it again");
  if (start.starts_with("version https://git-lfs")) {
    fail<LoadError>("it is a Git LFS pointer, not the model; fetch it with `git lfs pull`");
  }
  if (start.starts_with("\x1F\x8B")) fail<LoadError>("it is compressed with gzip; unpack it first");
  if (start.size() > 9 && start.substr(8, 2) == "{\"") {
    fail<LoadError>("it holds safetensors weights without the model's code; ", kHowToSave);
  }
  if (start.size() > 8 && start.substr(4, 4) == "PTMF") {
    fail<LoadError>(
        "it is TorchScript in the flatbuffer format of PyTorch Mobile, which jitney does not read; "
        "save the model as an archive, with torch.jit.save");
  }
  if (start[0] == '\x80') {
    fail<LoadError>("it is a pickled checkpoint, not TorchScript, and jitney never unpickles; ",
                    kHowToSave);
  }
  if (start[0] == '<') fail<LoadError>("it is a web page, not the model; download it again");
  fail<LoadError>("it is not a TorchScript, ONNX, .pt2 or .jitney file; ", kHowToSave);
}

std::string read_record(PyTorchStreamReader& reader, const std::string& name) {
  const auto [data, size] = reader.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

Archive::Kind kind_of(PyTorchStreamReader& reader) {
  if (reader.hasRecord("constants.pkl")) return Archive::Kind::torchscript;
  if (reader.hasRecord("archive_format") || reader.hasRecord("serialized_exported_program.json")) {
    const bool compiled = std::ranges::any_of(reader.getAllRecords(), [](const std::string& name) {
      return name.starts_with(kCompiledFolder);
    });
    return compiled ? Archive::Kind::compiled_package : Archive::Kind::exported_program;
  }
  if (reader.hasRecord("model.json")) {
    fail<LoadError>(
        "it is TorchScript in the format of torch 1.2 and earlier, which this torch cannot read; "
        "load it with an older torch, such as 1.7, and write it again with torch.jit.save");
  }
  // Only a pickled nn.Module has the attribute _forward_hooks.
  const bool module = reader.hasRecord("data.pkl") &&
                      read_record(reader, "data.pkl").find("_forward_hooks") != std::string::npos;
  fail<LoadError>(module ? "it is a pickled Python module from torch.save, not TorchScript, and "
                           "jitney never unpickles; "
                         : "it is a checkpoint (a state_dict) from torch.save, not TorchScript: it "
                           "has weights but no code; ",
                  kHowToSave);
}

}  // namespace

// An ONNX file begins with the protobuf tag of its IR version.
bool is_onnx(const std::filesystem::path& path) {
  return first_bytes(path).starts_with('\x08') && !is_compiled(path);
}

bool is_compiled(const std::filesystem::path& path) {
  return engine::standalone::has_magic(first_bytes(path));
}

Archive::Archive(const std::filesystem::path& path) {
  const std::string start = first_bytes(path);
  if (!start.starts_with("PK")) refuse_other_format(start);
  try {
    file_ = std::make_shared<caffe2::serialize::FileAdapter>(path.string());
    const Checksums checksums = read_checksums(*file_);
    if (!checksums.contains("version") && !checksums.contains(".data/version")) {
      fail<LoadError>(
          "it is a zip archive, but not one that torch wrote; if the model is inside, "
          "unpack it first");
    }
    reader_ = std::make_unique<PyTorchStreamReader>(file_);
    kind_ = kind_of(*reader_);
    verify_checksums(checksums, *reader_);
  } catch (const c10::Error& error) {
    if (message_of(error).find("maximum supported version") != std::string::npos) {
      fail<LoadError>("a newer torch wrote it; install jitney against that version of torch");
    }
    fail<LoadError>("the file is damaged; copy or download it again");
  }
}

Archive::~Archive() = default;

std::vector<std::string> Archive::records() const { return reader_->getAllRecords(); }

std::optional<std::string> Archive::record(const std::string& name) const {
  if (!reader_->hasRecord(name)) return std::nullopt;
  return read_record(*reader_, name);
}

}  // namespace jitney
