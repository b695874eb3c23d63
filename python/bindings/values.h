// Between Python's values and TorchScript's. Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/model.h"

namespace jitney::python {

namespace py = pybind11;

// Converts the arguments of one call. NumPy arrays become tensors over the same memory, where
// their layout allows. Throws InputError.
class Arguments {
 public:
  std::vector<c10::IValue> by_position(const c10::FunctionSchema& schema, const py::tuple& values);
  NamedValues by_keyword(const c10::FunctionSchema& schema, const py::dict& values);
  // Values under a signature's flat names, whose types the runtime settles.
  NamedValues flat(const py::dict& values);

  // `value` for Python, with a copy of whatever lies in a read-only array among the arguments.
  [[nodiscard]] py::object result(c10::IValue value) const;
  [[nodiscard]] py::dict result(const NamedValues& values) const;

 private:
  c10::IValue convert(py::handle value, const c10::TypePtr& type, const std::string& name);
  c10::IValue convert_untyped(py::handle value, const std::string& name);
  c10::IValue convert_container(py::handle value, const c10::TypePtr& type,
                                const std::string& name);
  at::Tensor share_array(py::handle array, const std::string& name);

  std::vector<at::Tensor> read_only_;
};

}  // namespace jitney::python
