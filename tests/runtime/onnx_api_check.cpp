// Compiles only if jitney's declarations of ONNX Runtime's C API match ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include "runtime/backends/onnx/c_api.h"

namespace jitney::onnx {
namespace {

// A type as c_api.h declares it: with int for each enumeration, and without noexcept.
template <class T>
struct Declared {
  using type = T;
};
template <class T>
  requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Declared<T> {
  using type = int;
};
template <class T>
  requires std::is_enum_v<T>
struct Declared<T*> {
  using type = typename Declared<T>::type*;
};

template <class Result, class... Parameters>
auto as_declared(Result (*)(Parameters...)) ->
    typename Declared<Result>::type (*)(typename Declared<Parameters>::type...);

#define JITNEY_COMPARE(position, name, type)                           \
  static_assert(offsetof(OrtApi, name) == (position) * sizeof(void*)); \
  static_assert(std::is_same_v<decltype(as_declared(OrtApi::name)), decltype(Api::name)>);
JITNEY_ORT_FUNCTIONS(JITNEY_COMPARE)

static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi));
static_assert(offsetof(OrtApiBase, GetVersionString) == offsetof(ApiBase, GetVersionString));
static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(kLogOnlyFatal == ORT_LOGGING_LEVEL_FATAL);
static_assert(kInvalidProtobuf == ORT_INVALID_PROTOBUF);
static_assert(kDeviceAllocator == OrtDeviceAllocator);
static_assert(kDefaultMemory == OrtMemTypeDefault);

}  // namespace
}  // namespace jitney::onnx
