#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

const Lowering* find_any_lowering(std::string_view name) {
  static const LoweringIndex own{number_operators(), list_operators(),      factory_operators(),
                                 tensor_operators(), composite_operators(), sorting_operators()};
  if (const Lowering* found = own.find(name)) return found;
  if (const Lowering* found = find_lowering(name)) return found;
  // One entry serves all the overloads that take numbers, text and containers.
  const size_t dot = name.find('.');
  const bool takes_no_tensors =
      dot != name.npos &&
      is_among(name.substr(dot + 1), {"int", "float", "bool", "str", "int_float", "float_int", "t",
                                      "int_list", "float_list", "bool_list", "str_list", "device"});
  return takes_no_tensors ? own.find(std::string(name.substr(0, dot)) + ".*") : nullptr;
}

}  // namespace

Operator find_operator(std::string_view name) {
  Operator op{find_any_lowering(name)};
  const std::string_view base = name.substr(0, name.find('.'));
  if (op.lowering == nullptr && base.ends_with('_') && !base.ends_with("__")) {
    op.lowering = find_any_lowering(std::string(name).erase(base.size() - 1, 1));
    if (op.lowering != nullptr && op.lowering->result != Lowering::Result::like_inputs) return {};
    op.writes = true;
  }
  op.reads_number = is_among(name, {"aten::Bool.Tensor", "aten::Int.Tensor", "aten::Float.Tensor",
                                    "aten::item", "aten::ScalarImplicit", "aten::IntImplicit",
                                    "aten::FloatImplicit", "aten::_local_scalar_dense"});
  op.reads_sizes = is_among(
      name, {"aten::new_zeros", "aten::new_ones", "aten::new_full", "aten::new_empty",
             "aten::zeros_like", "aten::ones_like", "aten::full_like", "aten::empty_like"});
  return op;
}

Value call(const Arguments& a, std::string_view name, const std::vector<Value>& values,
           Version version) {
  CallArguments arguments(a.graph, values);
  return (version == Version::own ? find_any_lowering(name) : find_lowering(name))
      ->lower(arguments);
}

}  // namespace jitney::engine::standalone
