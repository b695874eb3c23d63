#include "runtime/backends/torchscript/importer/values.h"

namespace jitney::torchscript {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
}

}  // namespace

bool is_engine_type(const c10::TypePtr& type) {
  using enum c10::TypeKind;
  constexpr c10::TypeKind kKinds[] = {TensorType, IntType,   FloatType,   BoolType,
                                      NumberType, NoneType,  StringType,  DeviceObjType,
                                      ListType,   TupleType, OptionalType};
  return std::ranges::count(kKinds, type->kind()) > 0 &&
         std::ranges::all_of(type->containedTypes(), is_engine_type);
}

std::optional<at::ArrayRef<c10::IValue>> items_of(const c10::IValue& value) {
  if (value.isList()) return value.toListRef();
  if (value.isTuple()) return value.toTupleRef().elements().asArrayRef();
  return std::nullopt;
}

engine::Value to_engine(const c10::IValue& value,
                        c10::function_ref<engine::Value(const c10::IValue&)> convert_tensor,
                        c10::function_ref<void(engine::List&)> on_list) {
  if (value.isNone()) return {};
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isDevice()) return value.toDevice().str();
  if (value.isTensor()) return convert_tensor(value);
  const auto items = items_of(value);
  engine::require(items.has_value(), "an input is not a tensor, a number or a list");
  auto list = std::make_shared<engine::List>();
  on_list(*list);
  for (const c10::IValue& item : *items) {
    list->items.push_back(to_engine(item, convert_tensor, on_list));
  }
  return list;
}

c10::IValue scalar_to_torch(const engine::Value& value, const c10::TypePtr& type) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  const auto* text = std::get_if<std::string>(&value);
  if (text == nullptr) return {};
  const bool is_device = without_optional(type)->kind() == c10::TypeKind::DeviceObjType;
  return is_device ? c10::IValue(c10::Device(*text)) : c10::IValue(*text);
}

c10::TypePtr item_type(const c10::TypePtr& container, size_t index) {
  const c10::TypePtr type = without_optional(container);
  engine::require(is_engine_type(type), "an input is not a tensor, a number or a list");
  return type->containedType(type->kind() == c10::TypeKind::ListType ? 0 : index);
}

c10::IValue make_container(const c10::TypePtr& type, std::vector<c10::IValue> items) {
  const c10::TypePtr container = without_optional(type);
  if (const auto tuple = container->cast<c10::TupleType>()) {
    return tuple->name() ? c10::ivalue::Tuple::createNamed(std::move(items), tuple)
                         : c10::ivalue::Tuple::create(std::move(items));
  }
  engine::require(container->kind() == c10::TypeKind::ListType);
  c10::impl::GenericList list(c10::unshapedType(container->containedType(0)));
  list.reserve(items.size());
  for (c10::IValue& item : items) list.push_back(std::move(item));
  return list;
}

}  // namespace jitney::torchscript
