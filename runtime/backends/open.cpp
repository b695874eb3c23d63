#include "runtime/backends/open.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "jitney/threads.h"
#include "runtime/backends/aotinductor/package.h"
#include "runtime/backends/onnx/plugin.h"
#include "runtime/backends/program/backend.h"
#include "runtime/backends/torchscript/backend.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

std::unique_ptr<Program> open_onnx(const std::filesystem::path& path, const LoadOptions& options) {
  if (options.host) return options.host(path, "onnx");
  const int threads = options.threads.value_or(std::min(at::get_num_threads(), thread_budget()));
  return onnx::open(path, options.device, threads);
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

std::unique_ptr<Backend> open_backend(const std::filesystem::path& path,
                                      const LoadOptions& options) {
  if (std::error_code ignored; std::filesystem::is_regular_file(path / "split.json", ignored)) {
    if (options.host) return program::wrap(options.host(path, "pipeline"), "pipeline");
    fail<LoadError>("it is a folder of stages, which only Python runs; load the original");
  }
  // ONNX Runtime has devices of its own, which torch need not know.
  if (is_onnx(path)) return program::wrap(open_onnx(path, options), "onnx");
  const c10::Device device = usable_device(options.device);
  const Archive archive(path);
  if (archive.kind() == Archive::Kind::torchscript)
    return torchscript::load(archive, device, options);
  if (archive.kind() == Archive::Kind::compiled_package) {
    return program::wrap(aotinductor::open(path, archive, device), "aotinductor");
  }
  if (!options.host) {
    fail<LoadError>(
        "it is a torch.export program, which only Python can run; compile it with "
        "torch._inductor.aoti_compile_and_package, or use jitney.load");
  }
  return program::wrap(options.host(path, "torch.export"), "torch.export");
}

Opened open_folder(const OptimizedFolder& folder, const LoadOptions& options) {
  const std::string method = options.method.empty() ? folder.method : options.method;
  std::optional<std::string> problem = folder.objection;
  // A winner has only the method that it was made for.
  if (!problem && method == folder.method && options.optimize) {
    try {
      LoadOptions chosen = options;
      chosen.method = method;
      chosen.optimize = folder.optimize;
      if (!chosen.threads && folder.threads != INT_MAX) chosen.threads = folder.threads;
      return {open_backend(folder.winner, chosen), method, std::nullopt, folder.threads};
    } catch (const std::exception& error) {
      if (folder.winner == folder.original) throw;
      problem = message_of(error);
    }
  }
  if (problem) {
    problem = c10::str("the original runs in place of ", folder.winner.filename().string(), " (",
                       *problem, "); run jitney optimize on this machine");
  }
  LoadOptions chosen = options;
  chosen.method = method;
  return {open_backend(folder.original, chosen), method, problem};
}

}  // namespace jitney
