// Converts between Python's values and TorchScript's. Everything here needs the GIL.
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
  // Converts values under a signature's flat names. The runtime later casts them to the method's
  // types.
  NamedValues flat(const py::dict& values);

  // Converts a result to Python. A result that shares memory with a read-only input array is
  // copied.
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
