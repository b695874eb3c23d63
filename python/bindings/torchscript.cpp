// The runtime's inlining and freezing, for jitney.torchscript. Modules, graphs and schemas cross as
// torch's own Python classes.
#include "python/bindings/torchscript.h"

#include <c10/util/hash.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/backends/standalone/program.h"
#include "runtime/backends/torchscript/constants.h"
#include "runtime/backends/torchscript/graphs.h"
#include "runtime/backends/torchscript/passes/freezing.h"
#include "runtime/backends/torchscript/rebuilding.h"
#include "runtime/common/resident_memory.h"

namespace jitney::python {

namespace {

// Changes whenever a tensor is replaced or written to. torch does not count writes through `.data`
// or NumPy, so a few elements from across each tensor count too.
uint64_t fingerprint(const std::vector<at::Tensor>& tensors) {
  constexpr size_t kSamples = 8;
  size_t hash = 0;
  for (const at::Tensor& x : tensors) {
    const auto* data = static_cast<const char*>(x.const_data_ptr());
    hash = c10::get_hash(hash, reinterpret_cast<uintptr_t>(data), x.is_inference() ? 0 : x._version());
    const size_t count = x.is_non_overlapping_and_dense() ? x.numel() : std::min<size_t>(x.numel(), 1);
    for (size_t i = 0; i < std::min(count, kSamples); ++i) {
      const size_t at = count <= kSamples ? i : (count - 1) * i / (kSamples - 1);
      hash = c10::hash_combine(hash, std::hash<std::string_view>()({data + at * x.itemsize(), x.itemsize()}));
    }
  }
  return hash;
}

}  // namespace

void bind_torchscript(pybind11::module_& m) {
  pybind11::class_<torchscript::MethodGraph>(m, "MethodGraph")
      .def_readonly("schema", &torchscript::MethodGraph::schema)
      .def_readonly("graph", &torchscript::MethodGraph::graph);
  m.def("find_methods", torchscript::find_methods);
  m.def("inline_calls", torchscript::inline_calls);
  m.def("is_lifted_constant", torchscript::is_lifted_constant);
  m.def("freeze", torchscript::freeze);
  m.def("rebuild_module", torchscript::rebuild_module);
  m.def("engine_has_operator", standalone::has_operator);
  m.def("fingerprint", fingerprint);
  m.def("release_free_memory", release_free_memory);
}

}  // namespace jitney::python
