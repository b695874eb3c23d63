// Sizes, dtypes, lists and tuples.
#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

Value item_at(Arguments& a) {
  return a.list(0)[Arguments::wrap_axis(a.integer(1), static_cast<int>(a.list(0).size()))];
}

Value sizes_as_list(Arguments& a) {
  const Dims& sizes = a.sizes_of(a[0]);
  return make_list({sizes.begin(), sizes.end()});
}

Value append(Arguments& a) {
  const auto* list = std::get_if<ListPtr>(&a[0]);
  require(list != nullptr && !(*list)->is_shared, "it changes a list");
  (*list)->items.push_back(a[1]);
  return *list;
}

Value is_same(Arguments& a, bool expected) {
  require(a.is_none(0) || a.is_none(1));
  return (a.is_none(0) && a.is_none(1)) == expected;
}

// For operators that look at a tensor's sizes, dtype or device, but not at its elements.
Value ask_host(Arguments& a) {
  std::vector<Value> values(a.values().begin(), a.values().end());
  require(std::ranges::none_of(a.values().subspan(1), holds_unknown));
  values[0] = a.graph.add(op::Input{-1, {}}, {}, a.sizes_of(a[0]), a.dtype_of(a[0]));
  return a.evaluate(values).at(0);
}

}  // namespace

std::span<const Lowering> structure_lowerings() {
  constexpr auto kStructure = Lowering::Result::structure;
  static const Lowering table[] = {
      {"size prim::shape", kStructure, sizes_as_list, true},
      {"size.int", kStructure,
       [](Arguments& a) -> Value { return a.sizes_of(a[0])[a.axis(1, a.sizes_of(a[0]).size())]; },
       true},
      {"len.Tensor", kStructure,
       [](Arguments& a) -> Value {
         return require(!a.sizes_of(a[0]).empty()), a.sizes_of(a[0])[0];
       },
       true},
      {"dim", kStructure, [](Arguments& a) -> Value { return int64_t{a.sizes_of(a[0]).size()}; },
       true},
      {"numel", kStructure, [](Arguments& a) -> Value { return a.sizes_of(a[0]).product(); }, true},
      {"prim::dtype prim::device prim::layout prim::is_cuda prim::is_cpu prim::is_nested "
       "prim::is_sparse prim::is_quantized is_floating_point is_complex new_zeros new_ones "
       "new_full",
       kStructure, ask_host, true},
      {"zeros_like ones_like full_like", Lowering::Result::like_inputs, ask_host, true},
      {"prim::ListConstruct prim::TupleConstruct", kStructure,
       [](Arguments& a) { return make_list({a.values().begin(), a.values().end()}); }, true},
      {"prim::ListUnpack prim::TupleUnpack", kStructure,
       [](Arguments& a) { return make_list(a.list(0)); }, true, true},
      {"__getitem__.t prim::TupleIndex", kStructure, item_at, true},
      {"len.t", kStructure, [](Arguments& a) -> Value { return std::ssize(a.list(0)); }, true},
      {"append.t", kStructure, append, true},
      {"prim::unchecked_cast", kStructure, [](Arguments& a) { return a[0]; }, true},
      {"__is__", kStructure, [](Arguments& a) { return is_same(a, true); }, true},
      {"__isnot__", kStructure, [](Arguments& a) { return is_same(a, false); }, true},
  };
  return table;
}

}  // namespace jitney::engine
