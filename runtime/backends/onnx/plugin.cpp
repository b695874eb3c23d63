#include "runtime/backends/onnx/plugin.h"

#include <dlfcn.h>

#include <cstdlib>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney::onnx {
namespace {

decltype(&jitney_open_onnx) load_plugin() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libjitney_onnx.so");
  if (!std::filesystem::exists(path)) {
    fail<LoadError>(
        "it is ONNX, and this jitney was built without ONNX Runtime; build it with CMake and "
        "-DJITNEY_ONNXRUNTIME_ROOT=/path/to/onnxruntime, or use jitney.load in Python");
  }
  setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* entry = library == nullptr ? nullptr : dlsym(library, "jitney_open_onnx");
  if (entry == nullptr) {
    fail<LoadError>("ONNX Runtime does not load (", dlerror(),
                    "); put the folder of its libraries in LD_LIBRARY_PATH");
  }
  return reinterpret_cast<decltype(&jitney_open_onnx)>(entry);
}

}  // namespace

std::unique_ptr<Program> open(const std::filesystem::path& path, const std::string& device,
                              int threads) {
  static auto* const entry = load_plugin();
  return std::unique_ptr<Program>(entry(path.c_str(), device.c_str(), threads));
}

}  // namespace jitney::onnx
