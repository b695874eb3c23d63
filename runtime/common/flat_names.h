// Converts between TorchScript's nested values and the flat, named ones of jitney/signature.h.
// Python binds these functions, so that the naming rules exist once.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/jit_type.h>

#include "jitney/signature.h"

namespace jitney {

// The name of a value, from which the names of its members follow.
class JITNEY_API FlatName {
 public:
  explicit FlatName(std::string name) : name_(std::move(name)) {}
  // A method's result has no name, so its members get no prefix.
  static FlatName result() { return {}; }

  [[nodiscard]] std::string text() const { return name_.value_or("output"); }
  // The member under a dict's key or a named tuple's field.
  [[nodiscard]] FlatName key(const std::string& key) const;
  // The member at a position in a list or tuple.
  [[nodiscard]] FlatName index(size_t i) const;
  // Whether `name` is that of a member, at any depth.
  [[nodiscard]] bool holds(std::string_view name) const;

 private:
  FlatName() = default;
  std::optional<std::string> name_;
};

// Describes a value by its type alone. A tensor's dtype and shape stay unknown.
JITNEY_API ValueSpec flat_spec(const std::string& name, const c10::TypePtr& type);

// The signature that a schema alone gives.
Signature derive_signature(const c10::FunctionSchema& schema);

// Returns the first part of `type` that has no flat form, or null if every part has one.
JITNEY_API c10::TypePtr find_unflattenable(const c10::TypePtr& type);

// None has no flat form, and is left out.
JITNEY_API NamedValues flatten_arguments(const c10::FunctionSchema& schema,
                                         const std::vector<c10::IValue>& arguments);
NamedValues flatten_result(const c10::IValue& result);

// Builds all of a schema's arguments from flat values. Numbers may be given as tensors, and a
// string as a list of one. Throws InputError.
JITNEY_API std::vector<c10::IValue> assemble_arguments(const c10::FunctionSchema& schema,
                                                       NamedValues values);

// Builds the containers of the argument `name` as assemble_arguments() would, but leaves each flat
// value's name in its place. The exporter puts its own symbolic values there.
JITNEY_API c10::IValue nest_names(const c10::TypePtr& type, const std::string& name,
                                  const std::vector<std::string>& names);

}  // namespace jitney
