#include "runtime/serving/grpc/nghttp2.h"

#include <dlfcn.h>

#include "runtime/common/text.h"

namespace jitney::grpc::h2 {

const Library& nghttp2() {
  static const Library library = [] {
    void* handle = dlopen("libnghttp2.so.14", RTLD_NOW | RTLD_LOCAL);
    const auto find = [&](const char* name) {
      void* function = handle == nullptr ? nullptr : dlsym(handle, name);
      if (function != nullptr) return function;
      fail<Error>("gRPC needs libnghttp2, which does not load (", dlerror(),
                  "); install it with `apt install libnghttp2-14` or `dnf install libnghttp2`");
    };
    Library bound{};
#define JITNEY_BIND_NGHTTP2(name, result, parameters) \
  bound.name = reinterpret_cast<decltype(bound.name)>(find("nghttp2_" #name));
    JITNEY_NGHTTP2_FUNCTIONS(JITNEY_BIND_NGHTTP2)
#undef JITNEY_BIND_NGHTTP2
    return bound;
  }();
  return library;
}

}  // namespace jitney::grpc::h2
