#include "runtime/model/op_library.h"

#include <dlfcn.h>
#include <torch/version.h>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney {

void load_op_library(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(path, error);
  const std::string subject = "cannot load the operator library '" + path.string() + "': ";
  if (error) fail<LoadError>(subject, error.message(), "; check the path");
  // RTLD_NOW, so that a missing symbol fails here and not in the middle of a call.
  if (dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr) return;
  const std::string reason = dlerror();
  if (reason.find("undefined symbol") != std::string::npos) {
    fail<LoadError>(subject, reason,
                    ". It was probably built for another torch version or C++ ABI; rebuild it "
                    "against torch " TORCH_VERSION " with -D_GLIBCXX_USE_CXX11_ABI=",
                    _GLIBCXX_USE_CXX11_ABI);
  }
  fail<LoadError>(subject, reason,
                  "; pass a shared library built for this machine, with its dependencies in reach");
}

}  // namespace jitney
