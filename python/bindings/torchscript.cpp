// The runtime's inlining and freezing, for jitney.torchscript. Modules, graphs and schemas cross as
// torch's own Python classes.
#include "python/bindings/torchscript.h"

#include <pybind11/stl.h>

#include "runtime/backends/standalone/program.h"
#include "runtime/backends/torchscript/constants.h"
#include "runtime/backends/torchscript/graphs.h"
#include "runtime/backends/torchscript/passes/freezing.h"
#include "runtime/backends/torchscript/rebuilding.h"
#include "runtime/common/resident_memory.h"

namespace jitney::python {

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
  m.def("release_free_memory", release_free_memory);
}

}  // namespace jitney::python
