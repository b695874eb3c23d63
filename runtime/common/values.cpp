#include "runtime/common/values.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

using c10::IValue;
using c10::TypeKind;
using c10::TypePtr;

// Converts a tensor's elements to numbers of `type`, unless that would lose information.
std::optional<std::vector<IValue>> numbers_of(const at::Tensor& tensor, const TypePtr& type) {
  const at::ScalarType given = tensor.scalar_type();
  const bool integers = c10::isIntegralType(given, /*includeBool=*/false);
  const at::ScalarType wanted =
      type->kind() == TypeKind::NumberType && integers ? at::kLong : *number_dtype(type);
  const bool fits = wanted == at::kBool
                        ? given == at::kBool
                        : integers || (wanted == at::kDouble && tensor.is_floating_point());
  if (!fits) return std::nullopt;
  const at::Tensor dense = tensor.to(at::kCPU, wanted).contiguous();
  const auto all = [&]<class T>(const T* data) {
    return std::vector<IValue>(data, data + dense.numel());
  };
  if (wanted == at::kBool) return all(dense.const_data_ptr<bool>());
  if (wanted == at::kDouble) return all(dense.const_data_ptr<double>());
  if (given == at::kUInt64 && dense.lt(0).any().item<bool>()) return std::nullopt;
  return all(dense.const_data_ptr<int64_t>());
}

IValue list_of(const TypePtr& element, const std::vector<IValue>& items) {
  c10::impl::GenericList list(element);
  list.reserve(items.size());
  for (const IValue& item : items) list.push_back(item);
  return list;
}

}  // namespace

std::optional<at::ScalarType> number_dtype(const TypePtr& type) {
  if (type->kind() == TypeKind::IntType) return at::kLong;
  if (type->kind() == TypeKind::BoolType) return at::kBool;
  if (type->kind() == TypeKind::FloatType || type->kind() == TypeKind::NumberType) {
    return at::kDouble;
  }
  return std::nullopt;
}

TypePtr element_type(const TypePtr& type) {
  return type->kind() == TypeKind::ListType ? type->containedType(0) : type;
}

bool is_flat(const TypePtr& type) {
  return type->kind() == TypeKind::TensorType || number_dtype(element_type(type)) ||
         element_type(type)->kind() == TypeKind::StringType;
}

IValue convert_flat(const NamedValue& given, const TypePtr& type) {
  const IValue& value = given.value;
  if (value.isTensor() ? type->kind() == TypeKind::TensorType : value.type()->isSubtypeOf(*type)) {
    return value;
  }
  const TypePtr element = element_type(type);
  const IValue array = is_flat(value.type()) ? to_array(value) : IValue();
  std::optional<std::vector<IValue>> items;
  if (value.isList() && value.toListRef().empty()) {
    items.emplace();  // An empty list has no element type of its own.
  } else if (array.isTensor() && number_dtype(element) && array.toTensor().dim() <= 1) {
    items = numbers_of(array.toTensor(), element);
  } else if (array.isList() && element->kind() == TypeKind::StringType) {
    items = array.toListRef().vec();
  }
  if (items && type->kind() == TypeKind::ListType) return list_of(element, *items);
  if (items && items->size() == 1) return items->front();
  fail<InputError>("input '", given.name, "' is ", describe(value), ", expected ",
                   type->annotation_str());
}

IValue to_array(const IValue& value) {
  if (value.isTensor()) return value;
  const TypePtr element = element_type(value.type());
  const at::ArrayRef<IValue> items = value.isList() ? value.toListRef() : at::ArrayRef(value);
  if (element->kind() == TypeKind::StringType) return list_of(element, items.vec());
  const auto dtype = number_dtype(element);
  if (!dtype) fail<Error>("a ", value.type()->annotation_str(), " has no form as an array");
  const at::Tensor tensor = at::empty({static_cast<int64_t>(items.size())}, at::dtype(*dtype));
  const auto fill = [&]<class T>(T* data) {
    for (const IValue& item : items) *data++ = item.toScalar().to<T>();
  };
  if (*dtype == at::kLong) fill(tensor.mutable_data_ptr<int64_t>());
  if (*dtype == at::kDouble) fill(tensor.mutable_data_ptr<double>());
  if (*dtype == at::kBool) fill(tensor.mutable_data_ptr<bool>());
  return value.isList() ? tensor : tensor.squeeze_(0);
}

IValue map_tensors(const IValue& value,
                   const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  const auto map_all = [&](at::ArrayRef<IValue> items) {
    std::vector<IValue> changed;
    changed.reserve(items.size());
    for (const IValue& item : items) changed.push_back(map_tensors(item, change));
    return changed;
  };
  if (value.isTuple()) {
    return c10::ivalue::Tuple::createNamed(map_all(value.toTupleRef().elements().asArrayRef()),
                                           value.toTupleRef().type());
  }
  if (value.isList()) return list_of(value.toList().elementType(), map_all(value.toListRef()));
  if (value.isGenericDict()) {
    const auto dict = value.toGenericDict();
    c10::impl::GenericDict copy(dict.keyType(), dict.valueType());
    for (const auto& item : dict) copy.insert(item.key(), map_tensors(item.value(), change));
    return copy;
  }
  if (value.isObject() && !value.isCustomClass()) {
    auto copy = value.toObjectRef().copy();
    for (size_t i = 0; i < copy->slots().size(); ++i) {
      copy->setSlot(i, map_tensors(copy->getSlot(i), change));
    }
    return copy;
  }
  return value;
}

std::string describe(const IValue& value) {
  if (!value.isTensor()) return value.type()->annotation_str();
  if (!value.toTensor().defined()) return "an undefined tensor";
  return c10::str(dtype_name(value.toTensor().scalar_type()), value.toTensor().sizes());
}

}  // namespace jitney
