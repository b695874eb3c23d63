// Helpers for the adapters between torch's dispatcher and the kernels.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <class Kernel, class... Args>
void run_kernel(const Args&... args) {
  cpu::dispatch<Kernel>(cpu::active_isa(), args..., cpu::torch_executor());
}

// Returns the index of `value` in `names` as an Enum. Throws, listing the names, if it is absent.
template <class Enum>
Enum parse_choice(const char* op, const char* argument, std::string_view value,
                  at::ArrayRef<std::string_view> names) {
  const auto* found = std::ranges::find(names, value);
  TORCH_CHECK(found != names.end(), op, ": ", argument, " is '", value, "'; use one of ",
              c10::Join(", ", names));
  return static_cast<Enum>(found - names.begin());
}

// The dtype's name as users write it, such as "float32".
inline std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

// Each operator has one function for both real and meta tensors, which returns early for meta
// tensors. A call that mixes the two is dispatched to the Meta key, and must fail here first.
inline void check_same_device(const char* op, const at::Tensor& first,
                              std::initializer_list<const at::Tensor*> others) {
  for (const at::Tensor* other : others) {
    TORCH_CHECK(!other->defined() || other->device() == first.device(), op, ": tensors are on ",
                first.device(), " and on ", other->device(), "; move them to one device");
  }
}

// Like at::empty, but skips the dispatcher, which costs as much as a small kernel.
inline at::Tensor empty_on_cpu(at::IntArrayRef sizes, at::ScalarType dtype,
                               std::optional<at::MemoryFormat> format = std::nullopt) {
  at::Tensor tensor = at::detail::empty_cpu(sizes, dtype, false, format);
  // malloc maps large blocks afresh, and the page faults of the first writes then take longer than
  // the computation. Huge pages, if the system grants them, make those faults few.
  constexpr size_t kHugePage = 2 << 20;
  size_t bytes = tensor.nbytes();
  if (bytes >= 4 * kHugePage) {
    void* begin = tensor.mutable_data_ptr();
    std::align(kHugePage, kHugePage, begin, bytes);
    madvise(begin, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

// An uninitialised tensor on the device of `like`.
inline at::Tensor empty_on(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                           std::optional<at::MemoryFormat> format = std::nullopt) {
  if (!like.is_cpu()) return at::empty_symint(sizes, like.options().dtype(dtype), format);
  return empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype, format);
}

inline at::Tensor as_dtype(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// 16-bit and integer tensors are computed in float32.
inline at::ScalarType compute_dtype(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Turns autocast off in a scope, so that it does not cast the ATen operations inside an operator.
struct NoAutocast : c10::impl::ExcludeDispatchKeyGuard {
  NoAutocast() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
};

}  // namespace jitney

// Calls register_functions(torch::Library&) for the CPU, for meta tensors and for every other
// device.
#define JITNEY_REGISTER_FOR_ALL_DEVICES(register_functions)                           \
  TORCH_LIBRARY_IMPL(jitney, CompositeExplicitAutograd, m) { register_functions(m); } \
  TORCH_LIBRARY_IMPL(jitney, CPU, m) { register_functions(m); }                       \
  TORCH_LIBRARY_IMPL(jitney, Meta, m) { register_functions(m); }
