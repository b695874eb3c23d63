#include "runtime/common/values.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <charconv>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

using c10::IValue;
using c10::TypeKind;
using c10::TypePtr;

std::optional<at::ScalarType> number_dtype(const TypePtr& type) {
  if (type->kind() == TypeKind::IntType) return at::kLong;
  if (type->kind() == TypeKind::BoolType) return at::kBool;
  if (type->kind() == TypeKind::FloatType || type->kind() == TypeKind::NumberType) {
    return at::kDouble;
  }
  return std::nullopt;
}

// The type itself, or a list's element type.
TypePtr element_type(const TypePtr& type) {
  return type->kind() == TypeKind::ListType ? type->containedType(0) : type;
}

bool is_flat(const TypePtr& type) {
  return type->kind() == TypeKind::TensorType || number_dtype(element_type(type)) ||
         element_type(type)->kind() == TypeKind::StringType;
}

// Names the members of a container. A result has no name of its own.
class Name {
 public:
  explicit Name(std::optional<std::string> name) : name_(std::move(name)) {}
  [[nodiscard]] std::string text() const { return name_.value_or("output"); }
  [[nodiscard]] Name key(const std::string& key) const {
    return Name(name_ ? *name_ + "." + key : key);
  }
  [[nodiscard]] Name index(size_t i) const {
    return Name((name_ ? *name_ + "." : "output_") + std::to_string(i));
  }
  [[nodiscard]] Name member(const c10::TupleType& tuple, size_t i) const {
    return tuple.schema() ? key(tuple.schema()->arguments()[i].name()) : index(i);
  }

 private:
  std::optional<std::string> name_;
};

void derive(const TypePtr& type, const Name& name, bool optional, std::vector<ValueSpec>& specs) {
  if (type->kind() == TypeKind::NoneType) return;
  if (type->kind() == TypeKind::OptionalType) {
    return derive(type->containedType(0), name, true, specs);
  }
  if (const auto* tuple = type->castRaw<c10::TupleType>()) {
    for (size_t i = 0; i < tuple->elements().size(); ++i) {
      derive(tuple->elements()[i], name.member(*tuple, i), optional, specs);
    }
    return;
  }
  ValueSpec& spec = specs.emplace_back();
  spec.name = name.text();
  spec.type = type->annotation_str();
  spec.optional = optional;
  if (!is_flat(type) || type->kind() == TypeKind::TensorType) return;
  spec.dtype = number_dtype(element_type(type));
  spec.shape.emplace();
  if (type->kind() == TypeKind::ListType) spec.shape->push_back({{}, spec.name + "_length"});
}

void flatten(const IValue& value, const Name& name, NamedValues& flat) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
  if (value.isTuple()) {
    const auto& tuple = value.toTupleRef();
    for (size_t i = 0; i < tuple.size(); ++i) {
      flatten(tuple.elements()[i], name.member(*tuple.type(), i), flat);
    }
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      const IValue& key = item.key();
      flatten(item.value(), name.key(key.isString() ? key.toStringRef() : c10::str(key)), flat);
    }
  } else if (value.isList() && !is_flat(value.type())) {
    for (size_t i = 0; i < value.toListRef().size(); ++i) {
      flatten(value.toListRef()[i], name.index(i), flat);
    }
  } else {
    flat.push_back({name.text(), value});
  }
}

// The elements of a tensor as numbers of `type`, if they all can be without loss.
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

class Assembler {
 public:
  explicit Assembler(NamedValues values) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (!left_.emplace(values[i].name, Item{i, std::move(values[i].value)}).second) {
        fail<InputError>("input '", values[i].name, "' is given twice");
      }
    }
  }

  [[nodiscard]] bool has(const std::string& name) const {
    const auto member = left_.lower_bound(name + ".");
    return left_.contains(name) || (member != left_.end() && member->first.starts_with(name + "."));
  }

  IValue take(const TypePtr& type, const Name& name) {
    const std::string text = name.text();
    if (type->kind() == TypeKind::NoneType) return {};
    if (const auto whole = left_.find(text); whole != left_.end()) {
      const NamedValue given{text, std::move(whole->second.value)};
      left_.erase(whole);
      if (type->kind() != TypeKind::OptionalType) return convert_flat(given, type);
      return given.value.isNone() ? IValue() : convert_flat(given, type->containedType(0));
    }
    if (type->kind() == TypeKind::OptionalType) {
      return has(text) ? take(type->containedType(0), name) : IValue();
    }
    if (const auto tuple = type->cast<c10::TupleType>()) {
      std::vector<IValue> members;
      for (const TypePtr& member : tuple->elements()) {
        members.push_back(take(member, name.member(*tuple, members.size())));
      }
      return c10::ivalue::Tuple::createNamed(std::move(members), tuple);
    }
    if (type->kind() == TypeKind::ListType && !is_flat(type)) {
      c10::impl::GenericList list(type->containedType(0));
      while (has(name.index(list.size()).text())) {
        list.push_back(take(type->containedType(0), name.index(list.size())));
      }
      return list;
    }
    if (type->kind() == TypeKind::DictType) return take_dict(type, name);
    if (missing_.empty()) missing_ = text;
    return {};
  }

  // A misspelt name is the likely cause of a missing one, so it is reported first.
  void finish(const c10::FunctionSchema& schema) const {
    if (left_.empty() && missing_.empty()) return;
    const std::string known = join(derive_signature(schema).inputs, [](const ValueSpec& spec) {
      const bool open = !spec.shape && spec.type != "Tensor";
      return spec.name + (!open ? "" : spec.type.starts_with("List") ? ".<index>" : ".<key>");
    });
    if (!left_.empty()) {
      fail<InputError>("there is no input '", left_.begin()->first, "'; the inputs are: ", known);
    }
    fail<InputError>("input '", missing_, "' is missing; the inputs are: ", known);
  }

 private:
  struct Item {
    size_t position;
    IValue value;
  };

  IValue take_dict(const TypePtr& type, const Name& name) {
    const TypePtr key_type = type->containedType(0);
    const TypePtr value_type = type->containedType(1);
    const std::string prefix = name.text() + ".";
    std::map<size_t, std::string> keys;  // In the order given, which a model can see.
    for (auto it = left_.lower_bound(prefix); it != left_.end() && it->first.starts_with(prefix);
         ++it) {
      const std::string rest = it->first.substr(prefix.size());
      keys[it->second.position] = is_flat(value_type) ? rest : rest.substr(0, rest.find('.'));
    }
    c10::impl::GenericDict dict(key_type, value_type);
    for (const auto& [position, text] : keys) {
      IValue key = text;
      if (key_type->kind() != TypeKind::StringType) {
        int64_t number = 0;
        std::from_chars(text.data(), text.data() + text.size(), number);
        if (key_type->kind() != TypeKind::IntType || std::to_string(number) != text) continue;
        key = number;
      }
      if (!dict.contains(key)) dict.insert(key, take(value_type, name.key(text)));
    }
    return dict;
  }

  std::map<std::string, Item> left_;
  std::string missing_;
};

}  // namespace

Signature derive_signature(const c10::FunctionSchema& schema) {
  Signature signature;
  for (const c10::Argument& argument : schema.arguments()) {
    derive(argument.type(), Name(argument.name()), argument.default_value().has_value(),
           signature.inputs);
  }
  derive(schema.returns().at(0).type(), Name(std::nullopt), false, signature.outputs);
  return signature;
}

TypePtr find_unflattenable(const TypePtr& type) {
  const TypeKind kind = type->kind();
  if (is_flat(type) || kind == TypeKind::NoneType) return nullptr;
  if (kind == TypeKind::DictType) {
    const TypeKind key = type->containedType(0)->kind();
    const bool nameable = key == TypeKind::StringType || key == TypeKind::IntType;
    return nameable ? find_unflattenable(type->containedType(1)) : type;
  }
  if (kind != TypeKind::OptionalType && kind != TypeKind::TupleType && kind != TypeKind::ListType) {
    return type;
  }
  for (const TypePtr& member : type->containedTypes()) {
    if (TypePtr found = find_unflattenable(member)) return found;
  }
  return nullptr;
}

NamedValues flatten_arguments(const c10::FunctionSchema& schema,
                              const std::vector<IValue>& arguments) {
  NamedValues flat;
  flat.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    flatten(arguments[i], Name(schema.arguments()[i].name()), flat);
  }
  return flat;
}

NamedValues flatten_result(const IValue& result) {
  NamedValues flat;
  flatten(result, Name(std::nullopt), flat);
  return flat;
}

std::vector<IValue> assemble_arguments(const c10::FunctionSchema& schema, NamedValues values) {
  const auto& parameters = schema.arguments();
  // As in Triton, the keys of a sole dict may stand alone.
  if (parameters.size() == 1 && parameters[0].type()->kind() == TypeKind::DictType) {
    const std::string& name = parameters[0].name();
    for (NamedValue& given : values) {
      if (!given.name.starts_with(name + ".") && !given.value.isGenericDict()) {
        given.name = name + "." + given.name;
      }
    }
  }
  Assembler assembler(std::move(values));
  std::vector<IValue> arguments;
  for (const c10::Argument& parameter : parameters) {
    const bool defaulted = parameter.default_value() && !assembler.has(parameter.name());
    arguments.push_back(defaulted ? *parameter.default_value()
                                  : assembler.take(parameter.type(), Name(parameter.name())));
  }
  assembler.finish(schema);
  return arguments;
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
