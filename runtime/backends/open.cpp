#include "runtime/backends/open.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "jitney/threads.h"
#include "runtime/backends/aotinductor/package.h"
#include "runtime/backends/folder.h"
#include "runtime/backends/manifest.h"
#include "runtime/backends/onnx/session.h"
#include "runtime/backends/program/backend.h"
#include "runtime/backends/standalone/program.h"
#include "runtime/backends/torchscript/backend.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

class NativeCodeRefused : public LoadError {
 public:
  using LoadError::LoadError;
};

// A torch.export program unpickles as it loads, and an AOTInductor package is a shared library.
void check_native_code(const Archive& archive, const LoadOptions& options) {
  if (options.allow_native_code || archive.kind() == Archive::Kind::torchscript) return;
  fail<NativeCodeRefused>(
      "loading a .pt2 file runs code from it; if you trust the file, pass --allow-native-code "
      "(allow_native_code in Python and C++)");
}

std::unique_ptr<Backend> wrap(const LoadOptions& options, std::unique_ptr<Program> flat,
                              std::string format) {
  std::unique_ptr<Backend> backend = program::wrap(std::move(flat), std::move(format));
  backend->amend_info([&](ModelInfo& info) {
    if (options.precision == Precision::saved) return;
    info.warnings.emplace_back("it runs as saved and not in bfloat16, since it is not TorchScript");
  });
  return backend;
}

std::unique_ptr<Backend> open_file(const std::filesystem::path& path, const LoadOptions& options) {
  if (is_onnx(path)) {  // ONNX Runtime may have a device that this torch does not know.
    const int threads = options.threads.value_or(std::min(at::get_num_threads(), thread_budget()));
    return wrap(options, onnx::open(path, options.device, threads), "onnx");
  }
  const c10::Device device = usable_device(options.device);
  if (is_compiled(path)) return wrap(options, standalone::open(path, device), "jitney");
  const Archive archive(path);
  check_native_code(archive, options);
  if (archive.kind() == Archive::Kind::torchscript) {
    return torchscript::load(archive, device, options);
  }
  if (archive.kind() == Archive::Kind::compiled_package) {
    return wrap(options, aotinductor::open(path, archive, device), "aotinductor");
  }
  if (!options.host) {
    fail<LoadError>(
        "it is a torch.export program, which only Python can run; compile it with "
        "torch._inductor.aoti_compile_and_package, or use jitney.load");
  }
  std::unique_ptr<Program> exported = options.host(path, "torch.export");
  const auto script = options.optimize ? exported->as_torchscript() : std::nullopt;
  if (!script) return wrap(options, std::move(exported), "torch.export");
  std::unique_ptr<Backend> backend = torchscript::load(Archive(*script), device, options);
  backend->amend_info([&](ModelInfo& info) {
    info.format = "torch.export";
    for (std::string& warning : exported->describe().warnings)
      info.warnings.push_back(std::move(warning));
  });
  return backend;
}

std::unique_ptr<Backend> open_stages(const std::filesystem::path& path,
                                     const LoadOptions& options) {
  if (!options.host) {
    fail<LoadError>("it is a folder of stages, which only Python runs; load the original");
  }
  // The host may load the stages in other processes, so they are checked here.
  read_manifest(path, kSplitManifest, [&](const json::value& manifest) {
    for (const json::value& name : manifest.at("files").as_array()) {
      const std::filesystem::path stage = file_in(path, name);
      if (!options.allow_native_code && std::filesystem::exists(stage) && !is_onnx(stage) &&
          !is_compiled(stage)) {
        check_native_code(Archive(stage), options);
      }
    }
  });
  return wrap(options, options.host(path, "pipeline"), "pipeline");
}

// Opens the winner or, where that cannot run, the original with a warning.
Opened open_optimized(const OptimizedFolder& folder, LoadOptions options) {
  if (options.method.empty()) options.method = folder.method;
  std::optional<std::string> problem = folder.unmet_need;
  std::string advice = "; run jitney optimize on this machine";
  // A winner has only the method that it was made for.
  if (!problem && options.method == folder.method && options.optimize) {
    try {
      LoadOptions tuned = options;
      tuned.optimize = folder.optimize;
      if (folder.is_bfloat16) tuned.precision = Precision::bfloat16;
      if (!tuned.threads && folder.threads != INT_MAX) tuned.threads = folder.threads;
      return {open_file(folder.winner, tuned), options.method, folder.threads};
    } catch (const std::exception& error) {
      if (folder.winner == folder.original) throw;
      problem = message_of(error);
      if (dynamic_cast<const NativeCodeRefused*>(&error) != nullptr) advice.clear();
    }
  }
  std::unique_ptr<Backend> original = open_file(folder.original, options);
  if (problem) {
    original->amend_info([&](ModelInfo& info) {
      info.warnings.push_back(c10::str("the original runs in place of ",
                                       folder.winner.filename().string(), " (", *problem, ")",
                                       advice));
    });
  }
  return {std::move(original), options.method};
}

}  // namespace

c10::Device usable_device(const std::string& name) {
  try {
    return at::empty({1}, at::device(c10::Device(name))).device();
  } catch (const std::exception&) {
    fail<LoadError>("the device '", name, "' is not available to this torch on this machine; ",
                    "use 'cpu'");
  }
}

Opened open_model(const std::filesystem::path& path, const LoadOptions& options) {
  const std::optional<std::string_view> manifest = manifest_in(path);
  return manifest == kOptimizedManifest
             ? open_optimized(OptimizedFolder::read(path), options)
             : Opened{manifest ? open_stages(path, options) : open_file(path, options),
                      options.method};
}

}  // namespace jitney
