#include "python/bindings/values.h"

#include <pybind11/numpy.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/tensor_numpy.h>

namespace jitney::python {
namespace {

using c10::IValue;
using c10::TypeKind;

bool is_array(py::handle value) { return py::isinstance<py::array>(value); }

bool is_numpy_scalar(py::handle value) {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> generic;
  generic.call_once_and_store_result([] { return py::module_::import("numpy").attr("generic"); });
  return py::isinstance(value, generic.get_stored());
}

bool is_sequence(py::handle value) {
  return py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value);
}

[[noreturn]] void refuse(py::handle value, const c10::TypePtr& type, const std::string& name) {
  const bool tensor = type->kind() == TypeKind::TensorType;
  throw InputError(c10::str("input '", name, "' is of type ", Py_TYPE(value.ptr())->tp_name,
                            ", expected ", type->annotation_str(),
                            tensor ? "; pass a torch tensor or a NumPy array" : ""));
}

// Stricter than pybind11, which would take 2 for a bool.
std::optional<IValue> convert_scalar(py::handle given, TypeKind kind, const std::string& name) {
  const bool boxed =
      is_numpy_scalar(given) ||
      ((is_array(given) || THPVariable_Check(given.ptr())) && given.attr("ndim").cast<int>() == 0);
  const py::object value = boxed ? given.attr("item")() : py::reinterpret_borrow<py::object>(given);
  if (py::isinstance<py::bool_>(value)) {
    return kind == TypeKind::BoolType ? std::optional<IValue>(value.cast<bool>()) : std::nullopt;
  }
  try {
    const bool integer = py::isinstance<py::int_>(value);
    if (integer && (kind == TypeKind::IntType || kind == TypeKind::NumberType)) {
      return value.cast<int64_t>();
    }
    if ((integer || py::isinstance<py::float_>(value)) &&
        (kind == TypeKind::FloatType || kind == TypeKind::NumberType)) {
      return value.cast<double>();
    }
    if (py::isinstance<py::str>(value) && kind == TypeKind::StringType) {
      return value.cast<std::string>();
    }
  } catch (const py::cast_error&) {
    throw InputError("input '" + name + "' does not fit in 64 bits, or is not valid Unicode");
  }
  return std::nullopt;
}

// Infers the type of None, a scalar or a list of scalars. Anything else is taken for a tensor.
c10::TypePtr flat_type_of(py::handle value) {
  if (value.is_none()) return c10::OptionalType::ofTensor();
  if (is_numpy_scalar(value) && !py::isinstance<py::str>(value)) return c10::TensorType::get();
  if (py::isinstance<py::bool_>(value)) return c10::BoolType::get();
  if (py::isinstance<py::int_>(value)) return c10::IntType::get();
  if (py::isinstance<py::float_>(value)) return c10::FloatType::get();
  if (py::isinstance<py::str>(value)) return c10::StringType::get();
  if (!is_sequence(value)) return c10::TensorType::get();
  c10::TypePtr element = c10::IntType::get();
  for (const py::handle item : value) {
    if (!is_sequence(item) && !py::isinstance<py::int_>(item)) element = flat_type_of(item);
    if (py::isinstance<py::bool_>(item)) element = c10::BoolType::get();
  }
  return c10::ListType::create(element);
}

}  // namespace

at::Tensor Arguments::share_array(py::handle given, const std::string& name) {
  auto array = py::reinterpret_borrow<py::array>(given);
  const py::dtype dtype = array.dtype();
  const auto torch_can_read = [&](py::ssize_t stride) {
    return stride >= 0 && stride % std::max<py::ssize_t>(dtype.itemsize(), 1) == 0;
  };
  if (dtype.byteorder() == '>' ||
      reinterpret_cast<uintptr_t>(array.data()) % dtype.alignment() != 0 ||
      !std::all_of(array.strides(), array.strides() + array.ndim(), torch_can_read)) {
    array = array.attr("astype")(dtype.attr("newbyteorder")("="), py::arg("order") = "C");
  }
  try {
    at::Tensor tensor = torch::utils::tensor_from_numpy(array.ptr(), false);
    if (!array.writeable()) read_only_.push_back(tensor);
    return tensor;
  } catch (const std::exception&) {
    throw InputError(c10::str("input '", name, "' is an array of ",
                              std::string(py::str(py::handle(dtype))),
                              ", which torch has no dtype for; convert it to numbers"));
  }
}

IValue Arguments::convert(py::handle value, const c10::TypePtr& type, const std::string& name) {
  switch (type->kind()) {
    case TypeKind::TensorType:
      if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
      if (is_array(value)) return share_array(value, name);
      if (is_numpy_scalar(value)) return share_array(py::array::ensure(value), name);
      break;
    case TypeKind::OptionalType:
      return value.is_none() ? IValue() : convert(value, type->containedType(0), name);
    case TypeKind::BoolType:
    case TypeKind::IntType:
    case TypeKind::FloatType:
    case TypeKind::NumberType:
    case TypeKind::StringType:
      if (auto scalar = convert_scalar(value, type->kind(), name)) return *scalar;
      break;
    case TypeKind::ListType:
    case TypeKind::TupleType:
    case TypeKind::DictType:
      return convert_container(value, type, name);
    default:
      try {
        return is_array(value) ? torch::jit::toIValue(py::cast(share_array(value, name)), type)
                               : torch::jit::toIValue(value, type);
      } catch (const std::exception&) {
        break;
      }
  }
  refuse(value, type, name);
}

IValue Arguments::convert_container(py::handle value, const c10::TypePtr& type,
                                    const std::string& name) {
  if (type->kind() == TypeKind::DictType) {
    if (!py::hasattr(value, "items")) refuse(value, type, name);
    c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    for (const py::handle item : value.attr("items")()) {
      const py::object key = item[py::int_(0)];
      const std::string member = name + "." + std::string(py::str(key));
      dict.insert(convert(key, type->containedType(0), member + " (the key)"),
                  convert(py::object(item[py::int_(1)]), type->containedType(1), member));
    }
    return dict;
  }
  if (py::isinstance<py::str>(value) && *type == *c10::ListType::ofStrings()) {
    return convert_container(py::make_tuple(value), type, name);
  }
  const auto tuple = type->cast<c10::TupleType>();
  const bool numbers = !tuple && type->containedType(0)->kind() != TypeKind::TensorType &&
                       is_array(value) && value.attr("ndim").cast<int>() == 1;
  if (!is_sequence(value) && !numbers) refuse(value, type, name);
  if (tuple && py::len(value) != tuple->elements().size()) {
    throw InputError(c10::str("input '", name, "' has ", py::len(value), " members, expected ",
                              type->annotation_str()));
  }
  std::vector<IValue> members;
  for (const py::handle member : value) {
    members.push_back(convert(member, type->containedType(tuple ? members.size() : 0),
                              name + "." + std::to_string(members.size())));
  }
  if (tuple) return c10::ivalue::Tuple::createNamed(std::move(members), tuple);
  c10::impl::GenericList list(type->containedType(0));
  for (IValue& member : members) list.push_back(std::move(member));
  return list;
}

IValue Arguments::convert_untyped(py::handle value, const std::string& name) {
  const bool text =
      is_array(value) && py::reinterpret_borrow<py::array>(value).dtype().kind() == 'U';
  if (text) return convert_untyped(value.attr("tolist")(), name);
  return convert(value, flat_type_of(value), name);
}

std::vector<IValue> Arguments::by_position(const c10::FunctionSchema& schema,
                                           const py::tuple& values) {
  std::vector<IValue> converted(values.size());  // The runtime reports any that are too many.
  for (size_t i = 0; i < std::min(values.size(), schema.arguments().size()); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    converted[i] = convert(values[i], parameter.type(), parameter.name());
  }
  return converted;
}

NamedValues Arguments::by_keyword(const c10::FunctionSchema& schema, const py::dict& values) {
  NamedValues converted;
  for (const auto& [key, value] : values) {
    const std::string name = py::str(key);
    const auto index = schema.argumentIndexWithName(name);  // The runtime reports unknown ones.
    converted.push_back(
        {name, index ? convert(value, schema.arguments()[*index].type(), name) : IValue()});
  }
  return converted;
}

NamedValues Arguments::flat(const py::dict& values) {
  NamedValues converted;
  for (const auto& [key, value] : values) {
    const std::string name = py::str(key);
    converted.push_back({name, convert_untyped(value, name)});
  }
  return converted;
}

py::object Arguments::result(IValue value) const {
  bool shares = false;
  if (!read_only_.empty()) {
    value.visit([&](const IValue& part) {
      shares |= part.isTensor() && std::ranges::any_of(read_only_, [&](const at::Tensor& input) {
                  return part.toTensor().is_alias_of(input);
                });
      return false;
    });
  }
  return torch::jit::toPyObject(shares ? value.deepcopy() : std::move(value));
}

py::dict Arguments::result(const NamedValues& values) const {
  py::dict converted;
  for (const auto& [name, value] : values) converted[py::str(name)] = result(value);
  return converted;
}

}  // namespace jitney::python
