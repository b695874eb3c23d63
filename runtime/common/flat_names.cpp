#include "runtime/common/flat_names.h"

#include <algorithm>
#include <charconv>

#include "jitney/error.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"

namespace jitney {
namespace {

using c10::IValue;
using c10::TypeKind;
using c10::TypePtr;

FlatName tuple_member(const FlatName& name, const c10::TupleType& tuple, size_t i) {
  return tuple.schema() ? name.key(tuple.schema()->arguments()[i].name()) : name.index(i);
}

void derive(const TypePtr& type, const FlatName& name, bool optional,
            std::vector<ValueSpec>& specs) {
  if (type->kind() == TypeKind::NoneType) return;
  if (type->kind() == TypeKind::OptionalType) {
    return derive(type->containedType(0), name, true, specs);
  }
  if (const auto* tuple = type->castRaw<c10::TupleType>()) {
    for (size_t i = 0; i < tuple->elements().size(); ++i) {
      derive(tuple->elements()[i], tuple_member(name, *tuple, i), optional, specs);
    }
    return;
  }
  specs.emplace_back(flat_spec(name.text(), type)).optional = optional;
}

void flatten(const IValue& value, const FlatName& name, NamedValues& flat) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
  if (value.isTuple()) {
    const auto& tuple = value.toTupleRef();
    for (size_t i = 0; i < tuple.size(); ++i) {
      flatten(tuple.elements()[i], tuple_member(name, *tuple.type(), i), flat);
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

// Builds nested values by taking flat ones out of a pool.
class Assembler {
 public:
  using ConvertLeaf = IValue (*)(const NamedValue&, const TypePtr&);

  Assembler(NamedValues values, ConvertLeaf convert) : convert_(convert) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (!unused_.emplace(values[i].name, Item{i, std::move(values[i].value)}).second) {
        fail<InputError>("input '", values[i].name, "' is given twice");
      }
    }
  }

  [[nodiscard]] bool has(const std::string& name) const {
    const auto member = unused_.lower_bound(name + ".");
    return unused_.contains(name) ||
           (member != unused_.end() && member->first.starts_with(name + "."));
  }

  IValue take(const TypePtr& type, const FlatName& name) {
    const std::string text = name.text();
    if (type->kind() == TypeKind::NoneType) return {};
    if (const auto whole = unused_.find(text); whole != unused_.end()) {
      const NamedValue given{text, std::move(whole->second.value)};
      unused_.erase(whole);
      if (type->kind() != TypeKind::OptionalType) return convert_(given, type);
      return given.value.isNone() ? IValue() : convert_(given, type->containedType(0));
    }
    if (type->kind() == TypeKind::OptionalType) {
      return has(text) ? take(type->containedType(0), name) : IValue();
    }
    if (const auto tuple = type->cast<c10::TupleType>()) {
      std::vector<IValue> members;
      for (const TypePtr& member : tuple->elements()) {
        members.push_back(take(member, tuple_member(name, *tuple, members.size())));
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

  // Throws if an input is unknown or missing. A misspelt name is the likely cause of a missing
  // input, so unknown names are reported first.
  void finish(const c10::FunctionSchema& schema) const {
    if (unused_.empty() && missing_.empty()) return;
    const std::string known = join(derive_signature(schema).inputs, [](const ValueSpec& spec) {
      const bool open = !spec.shape && spec.type != "Tensor";
      return spec.name + (!open ? "" : spec.type.starts_with("List") ? ".<index>" : ".<key>");
    });
    if (!unused_.empty()) {
      fail<InputError>("there is no input '", unused_.begin()->first, "'; the inputs are: ", known);
    }
    fail<InputError>("input '", missing_, "' is missing; the inputs are: ", known);
  }

 private:
  struct Item {
    size_t position;
    IValue value;
  };

  IValue take_dict(const TypePtr& type, const FlatName& name) {
    const TypePtr key_type = type->containedType(0);
    const TypePtr value_type = type->containedType(1);
    const std::string prefix = name.text() + ".";
    std::map<size_t, std::string> keys;  // Keeps the caller's order, which a model can observe.
    for (auto it = unused_.lower_bound(prefix);
         it != unused_.end() && it->first.starts_with(prefix); ++it) {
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

  ConvertLeaf convert_;
  std::map<std::string, Item> unused_;
  std::string missing_;
};

}  // namespace

FlatName FlatName::key(const std::string& key) const {
  return FlatName(name_ ? *name_ + "." + key : key);
}

FlatName FlatName::index(size_t i) const {
  return FlatName((name_ ? *name_ + "." : text() + "_") + std::to_string(i));
}

bool FlatName::holds(std::string_view name) const {
  return !name_ || name.starts_with(*name_ + ".");
}

ValueSpec flat_spec(const std::string& name, const TypePtr& type) {
  ValueSpec spec;
  spec.name = name;
  spec.type = type->annotation_str();
  if (!is_flat(type) || type->kind() == TypeKind::TensorType) return spec;
  spec.dtype = number_dtype(element_type(type));
  spec.shape.emplace();
  if (type->kind() == TypeKind::ListType) spec.shape->push_back({{}, name + "_length"});
  return spec;
}

Signature derive_signature(const c10::FunctionSchema& schema) {
  Signature signature;
  for (const c10::Argument& argument : schema.arguments()) {
    derive(argument.type(), FlatName(argument.name()), argument.default_value().has_value(),
           signature.inputs);
  }
  derive(schema.returns().at(0).type(), FlatName::result(), false, signature.outputs);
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
    flatten(arguments[i], FlatName(schema.arguments()[i].name()), flat);
  }
  return flat;
}

NamedValues flatten_result(const IValue& result) {
  NamedValues flat;
  flatten(result, FlatName::result(), flat);
  return flat;
}

std::vector<IValue> assemble_arguments(const c10::FunctionSchema& schema, NamedValues values) {
  const auto& parameters = schema.arguments();
  // As in Triton, if the only argument is a dict, its keys may be given without the argument's
  // name.
  if (parameters.size() == 1 && parameters[0].type()->kind() == TypeKind::DictType) {
    const std::string& name = parameters[0].name();
    for (NamedValue& given : values) {
      if (!given.name.starts_with(name + ".") && !given.value.isGenericDict()) {
        given.name = name + "." + given.name;
      }
    }
  }
  Assembler assembler(std::move(values), convert_flat);
  std::vector<IValue> arguments;
  for (const c10::Argument& parameter : parameters) {
    const bool defaulted = parameter.default_value() && !assembler.has(parameter.name());
    arguments.push_back(defaulted ? *parameter.default_value()
                                  : assembler.take(parameter.type(), FlatName(parameter.name())));
  }
  assembler.finish(schema);
  return arguments;
}

IValue nest_names(const TypePtr& type, const std::string& name,
                  const std::vector<std::string>& names) {
  NamedValues leaves;
  for (const std::string& leaf : names) leaves.push_back({leaf, leaf});
  const auto keep_name = [](const NamedValue& leaf, const TypePtr&) { return leaf.value; };
  return Assembler(std::move(leaves), keep_name).take(type, FlatName(name));
}

}  // namespace jitney
