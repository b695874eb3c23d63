#include "python/bindings/specs.h"

#include <pybind11/stl.h>

namespace jitney::python {

using namespace py::literals;

py::list to_python(const std::vector<ValueSpec>& specs) {
  py::list all;
  for (const ValueSpec& spec : specs) {
    py::object dtype = py::none();
    if (spec.dtype) dtype = py::str(std::string(c10::getDtypeNames(*spec.dtype).first));
    py::object shape = py::none();
    if (spec.shape) {
      py::list dims;
      for (const Dim& dim : *spec.shape) {
        dims.append(dim.size ? py::cast(*dim.size) : py::cast(dim.name));
      }
      shape = py::tuple(dims);
    }
    all.append(py::dict("name"_a = spec.name, "type"_a = spec.type, "dtype"_a = dtype,
                        "shape"_a = shape, "optional"_a = spec.optional,
                        "labels"_a = py::tuple(py::cast(spec.labels))));
  }
  return all;
}

std::vector<ValueSpec> specs_from(const py::handle& objects) {
  std::vector<ValueSpec> specs;
  for (const py::handle object : objects) {
    ValueSpec& spec = specs.emplace_back();
    spec.name = object.attr("name").cast<std::string>();
    spec.type = object.attr("type").cast<std::string>();
    spec.optional = object.attr("optional").cast<bool>();
    spec.labels = object.attr("labels").cast<std::vector<std::string>>();
    if (!object.attr("dtype").is_none()) {
      spec.dtype = c10::getStringToDtypeMap().at(object.attr("dtype").cast<std::string>());
    }
    if (object.attr("shape").is_none()) continue;
    spec.shape.emplace();
    for (const py::handle dim : object.attr("shape")) {
      spec.shape->push_back(py::isinstance<py::str>(dim) ? Dim{{}, dim.cast<std::string>()}
                                                         : Dim{dim.cast<int64_t>(), ""});
    }
  }
  return specs;
}

Signature signature_from(const py::handle& object) {
  return {specs_from(object.attr("inputs")), specs_from(object.attr("outputs"))};
}

}  // namespace jitney::python
