#include "python/bindings/flat_names.h"

#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind.h>

#include "python/bindings/specs.h"
#include "python/bindings/values.h"
#include "runtime/common/flat_names.h"
#include "runtime/common/values.h"

namespace jitney::python {
namespace {

FlatName flat_name_from(const std::optional<std::string>& name) {
  return name ? FlatName(*name) : FlatName::result();
}

// torch's own conversion would trust the containers' types, which the names in them do not have.
py::object names_to_python(const c10::IValue& nested) {
  if (nested.isNone()) return py::none();
  if (nested.isString()) return py::str(nested.toStringRef());
  if (nested.isGenericDict()) {
    py::dict members;
    for (const auto& item : nested.toGenericDict()) {
      members[torch::jit::toPyObject(item.key())] = names_to_python(item.value());
    }
    return members;
  }
  py::list members;
  for (const c10::IValue& member :
       nested.isTuple() ? nested.toTupleRef().elements().asArrayRef() : nested.toListRef()) {
    members.append(names_to_python(member));
  }
  return nested.isTuple() ? py::object(py::tuple(members)) : py::object(members);
}

}  // namespace

void bind_flat_names(py::module_& m) {
  m.def("flat_name",
        [](const std::optional<std::string>& name) { return flat_name_from(name).text(); });
  m.def("member_name",
        [](const std::optional<std::string>& container, const py::object& key, bool named) {
          const FlatName name = flat_name_from(container);
          return (named ? name.key(py::str(key)) : name.index(key.cast<size_t>())).text();
        });
  m.def("is_member", [](std::string_view name, const std::string& container) {
    return FlatName(container).holds(name);
  });
  m.def("flat_spec", [](const std::string& name, const py::object& value) -> py::object {
    py::dict single;
    single[py::str(name)] = value;
    const c10::IValue flat = Arguments().flat(single).front().value;
    return to_python({flat_spec(name, flat.type())})[0];
  });
  m.def("is_flat", is_flat);
  m.def("has_flat_form", [](const c10::TypePtr& type) { return !find_unflattenable(type); });
  m.def("field_names", [](const c10::TypePtr& type) {
    const auto* tuple = type->castRaw<c10::TupleType>();
    std::vector<std::string> names;
    if (tuple == nullptr || !tuple->schema()) return names;
    for (const c10::Argument& field : tuple->schema()->arguments()) names.push_back(field.name());
    return names;
  });
  m.def("nest_names", [](const c10::TypePtr& type, const std::string& name,
                         const std::vector<std::string>& names) {
    return names_to_python(nest_names(type, name, names));
  });
  // Returns the inputs in order, with their full names, their own types and the defaults filled in,
  // and also the defaults alone. Arguments that have no flat form are left out.
  m.def("complete_inputs", [](const Model& model, const py::dict& given) {
    Arguments converter;
    std::vector<c10::IValue> arguments = assemble_arguments(model.schema(), converter.flat(given));
    std::vector<c10::IValue> defaults;
    for (const c10::Argument& parameter : model.schema().arguments()) {
      const bool left_out = find_unflattenable(parameter.type()) != nullptr;
      if (left_out) arguments[defaults.size()] = c10::IValue();
      defaults.push_back(left_out ? c10::IValue()
                                  : parameter.default_value().value_or(c10::IValue()));
    }
    return py::make_tuple(converter.result(flatten_arguments(model.schema(), arguments)),
                          converter.result(flatten_arguments(model.schema(), defaults)));
  });
}

}  // namespace jitney::python
