#include "runtime/backends/torchscript/errors.h"

#include <torch/version.h>

#include <algorithm>
#include <sstream>

#include "runtime/common/text.h"

namespace jitney::torchscript {
namespace {

// The name that follows `marker` in a message of torch's, or nothing.
std::string name_after(const std::string& message, const std::string& marker) {
  const size_t at = message.find(marker);
  if (at == std::string::npos) return "";
  const size_t begin = at + marker.size();
  std::string name = message.substr(begin, message.find_first_of(" '\n", begin) - begin);
  if (name.ends_with('.')) name.pop_back();
  return name;
}

// The mobile backend whose operators or classes are in this namespace, if there is one.
const char* mobile_backend(const std::string& library) {
  if (library == "prepacked" || library == "xnnpack") return "XNNPACK";
  if (library.starts_with("vulkan")) return "Vulkan";
  if (library.starts_with("metal")) return "Metal";
  return library == "_nnapi" ? "NNAPI" : nullptr;
}

std::string explain_missing(const std::string& kind, const std::string& name) {
  const std::string library = name.substr(0, name.find_first_of(":."));
  const std::string uses = c10::str("it uses the ", kind, " ", name);
  if (library == "aten" || library == "prim" || library == "jitney") {
    return uses + ", which jitney " JITNEY_VERSION " on torch " TORCH_VERSION
                  " does not have; install the version that saved it";
  }
  if (const char* backend = mobile_backend(library)) {
    return c10::str("it was optimized for mobile devices and needs ", backend, " (", name,
                    "), which this build of torch does not have; use the file that "
                    "optimize_for_mobile was given");
  }
  if (library == "torchvision" || library == "torchaudio") {
    return c10::str(uses, " of ", library, "; install the ", library,
                    " that is made for torch " TORCH_VERSION
                    " or, in C++, pass its library in op_libraries");
  }
  return uses +
         ", which is not registered; pass the library that defines it with "
         "--op-library FILE.so (op_libraries in Python and C++)";
}

}  // namespace

std::string explain_load_failure(const std::exception& error) {
  const std::string message = message_of(error);
  if (const std::string op = name_after(message, "Unknown builtin op: "); !op.empty()) {
    return explain_missing("operator", op);
  }
  if (const std::string type = name_after(message, "__torch__.torch.classes."); !type.empty()) {
    return explain_missing("class", type);
  }
  const size_t begin = std::min(message.find_first_not_of('\n'), message.size());
  return c10::str("torch " TORCH_VERSION " cannot read it (",
                  message.substr(begin, message.find('\n', begin) - begin),
                  "); save it again with this version of torch");
}

// The interpreter wraps a failure in two tracebacks, whose source lines are indented.
std::string cause_of(const std::exception& error) {
  std::string message = message_of(error);
  const size_t mark = message.rfind("<--- HERE");
  if (mark == std::string::npos) return message;
  std::istringstream lines(message.substr(mark));
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos || line.find_first_of(" (") != colon + 1) continue;
    std::string cause = line.substr(line.starts_with("RuntimeError") ? colon + 2 : 0);
    while (std::getline(lines, line) && !line.empty()) cause += " " + line;
    return cause;
  }
  return message;
}

}  // namespace jitney::torchscript
