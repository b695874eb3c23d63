// Loads ONNX Runtime's shared library when the first ONNX file is opened. Programs that open none
// do not pay for it, and its telemetry can be turned off beforehand.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "runtime/backends/onnx/c_api.h"

namespace jitney::onnx {

struct Library : Api {
  std::string version;
  OrtEnv* environment;
  OrtAllocator* allocator;
  OrtMemoryInfo* cpu_memory;
};

// Stays loaded until the process ends. Throws LoadError, and then the next call tries again.
const Library& ort();

// A call of the C API failed.
class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const char* message) : std::runtime_error(message), code(status) {}
  int code;
};

// Throws ApiError unless `status` is null, which means success.
void check(OrtStatus* status, const Api& api = ort());

// An object of ONNX Runtime's, with the function that releases it.
template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function of the C API whose last parameter receives the result.
template <class T, class Function, class... Arguments>
T result_of(Function function, Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

}  // namespace jitney::onnx
