// Tensor operators that the engine otherwise leaves to torch. They are plain loops, or are made of
// other operators.
#include <cstring>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/operators/division.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

constexpr int64_t kFirstAxis = 0;

Value cast_to(Arguments& a, const Value& x, DType dtype) {
  return call(a, "to.dtype", {x, static_cast<int64_t>(dtype), false, false});
}

// Applies `Function` to each pair of elements in `dtype`. With `Divides`, an integer's second
// operand must not be zero.
template <auto Function, bool Divides = false>
Node* map_pairs(Arguments& a, const Value& first, const Value& second, DType dtype) {
  require(dtype != DType::boolean);
  Node* x = a.converted(first, dtype);
  Node* y = a.converted(second, dtype);
  const Dims sizes = broadcast_sizes(x->sizes, y->sizes);
  const auto run = [dtype, count = sizes.product()](const void* left, const void* right, void* to) {
    return with_element_type(dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < count; ++i) {
        const T operand = static_cast<const T*>(right)[i];
        if (Divides && std::is_integral_v<T> && operand == 0) return false;
        static_cast<T*>(to)[i] = Function(static_cast<const T*>(left)[i], operand);
      }
      return true;
    });
  };
  return a.graph.add(op::Routine{run}, {a.graph.expand(x, sizes), a.graph.expand(y, sizes)}, sizes,
                     dtype);
}

template <auto Function, bool Divides = false>
Value pairwise(Arguments& a) {
  return map_pairs<Function, Divides>(a, a[0], a[1], promoted_dtype(a, {0, 1}));
}

// Integers become float32 or, for a function that `Rounds`, stay as they are.
template <auto Function, bool Rounds = false>
Value of_reals(Arguments& a) {
  const bool is_real = kind_of(a.dtype_of(a[0])) == NumberKind::real;
  if (!is_real && Rounds) return a.tensor(0);
  constexpr auto kApply = []<class T>(T x, T) {
    if constexpr (std::is_integral_v<T>)
      return x;
    else
      return static_cast<T>(Function(x));
  };
  return map_pairs<kApply>(a, a[0], a[0], is_real ? a.dtype_of(a[0]) : DType::float32);
}

constexpr auto kFloorQuotient = [](auto x, auto y) { return floor_quotient(x, y); };
constexpr auto kSoftplus = [](auto x) { return x > 20 ? x : std::log1p(std::exp(x)); };
constexpr auto kSmaller = [](auto x, auto y) { return (x > y) || std::isnan(y) ? y : x; };

Value divide_with_rounding(Arguments& a) {
  if (a.is_none(2)) return call(a, "div.Tensor", {a[0], a[1]});
  if (a.text(2) == "floor") return pairwise<kFloorQuotient, true>(a);
  return pairwise<[](auto x, auto y) { return truncated_quotient(x, y); }, true>(a);
}

Value raise_to_power(Arguments& a) {
  const DType dtype = promoted_dtype(a, {0, 1});
  if (dtype == DType::float32 && is_tensor(a[0]) && !is_tensor(a[1]) && a.dtype_of(a[0]) == dtype &&
      (a.number(1) == 2 || a.number(1) == 3 || std::abs(a.number(1)) == 0.5)) {
    return call(a, "pow.Tensor_Scalar", {a[0], a[1]}, Version::hosted);
  }
  require(kind_of(dtype) == NumberKind::real, "its result is an integer");
  return pairwise<[]<class T>(T x, T y) {
    if constexpr (std::is_integral_v<T>)
      return x;
    else
      return std::pow(x, y);
  }>(a);
}

// The engine has these for float32 only.
template <auto Function>
Value in_any_dtype(Arguments& a, std::string_view name) {
  return a.dtype_of(a[0]) == DType::float32 ? call(a, name, {a[0]}, Version::hosted)
                                            : of_reals<Function>(a);
}

Node* to_integers(Arguments& a) {
  Node* x = a.converted(a[0], DType::float64);
  const auto run = [count = x->sizes.product()](const void* from, const void*, void* to) {
    for (int64_t i = 0; i < count; ++i) {
      const double real = static_cast<const double*>(from)[i];
      if (!(std::abs(real) < 0x1p63)) return false;
      static_cast<int64_t*>(to)[i] = static_cast<int64_t>(real);
    }
    return true;
  };
  return a.graph.add(op::Routine{run}, {x}, x->sizes, DType::int64);
}

// The dtype is argument `At`.
template <size_t At>
Value convert(Arguments& a, std::string_view name) {
  const DType given = a.dtype_of(a[0]);
  const bool truncates = kind_of(given) == NumberKind::real && !a.is_none(At) &&
                         a.integer(At) == static_cast<int64_t>(DType::int64);
  return truncates ? to_integers(a)
                   : call(a, name, {a.values().begin(), a.values().end()}, Version::hosted);
}

Value flattened(Arguments& a) { return a.graph.reshape(a.tensor(0), {a.sizes_of(a[0]).product()}); }

Value reduce_all(Arguments& a, std::string_view name) {
  return call(a, name,
              {flattened(a), make_list({kFirstAxis}), false, a.is_none(1) ? Value() : a[1]});
}

Value reduce_truth(Arguments& a, std::string_view name) {
  require(a.dtype_of(a[0]) != DType::uint8);
  const Value flags = cast_to(a, a.size() > 1 ? a[0] : flattened(a), DType::boolean);
  return call(a, name,
              {flags, make_list({a.size() > 1 ? a[1] : kFirstAxis}), a.size() > 1 && a.flag(2)});
}

Value cumulative_sum(Arguments& a) {
  require(a.is_none(2));
  const DType given = a.dtype_of(a[0]);
  const DType dtype = kind_of(given) == NumberKind::real ? given : DType::int64;
  Node* x = a.converted(a[0], dtype);
  const int64_t axis = a.axis(1, x->rank());
  x = a.graph.transpose(x, axis, -1);
  const auto run = [dtype, count = x->sizes.product(), length = x->sizes[-1]](
                       const void* from, const void*, void* to) {
    with_element_type(dtype, [&]<class T>(T) {
      std::conditional_t<std::is_integral_v<T>, uint64_t, double> sum = 0;
      for (int64_t i = 0; i < count; ++i) {
        sum = (i % length == 0 ? 0 : sum) + static_cast<const T*>(from)[i];
        static_cast<T*>(to)[i] = static_cast<T>(sum);
      }
    });
    return true;
  };
  return a.graph.transpose(a.graph.add(op::Routine{run}, {x}, x->sizes, dtype), axis, -1);
}

template <bool Lower>
Value triangle(Arguments& a) {
  const Dims& sizes = a.sizes_of(a[0]);
  require(sizes.size() >= 2);
  const Value rows = call(a, "unsqueeze", {call(a, "arange", {sizes[-2]}), int64_t{1}});
  const Value offsets = call(a, "sub.Tensor", {call(a, "arange", {sizes[-1]}), rows, int64_t{1}});
  const Value hidden = call(a, Lower ? "gt.Scalar" : "lt.Scalar", {offsets, a[1]});
  return call(a, "masked_fill.Scalar", {a[0], hidden, int64_t{0}});
}

// Replaces an axis by those of `indices`.
Node* take(Arguments& a, Node* x, int64_t axis, Node* indices) {
  const Dims sizes = x->sizes.with(axis, indices->sizes.product());
  const Dims column = Dims::filled(x->rank(), 1).with(axis, sizes[axis]);
  const Value spread = a.graph.expand(a.graph.reshape(indices, column), sizes);
  return a.graph.reshape(a.tensor(call(a, "gather", {x, axis, spread})),
                         sizes.first(axis) + indices->sizes + sizes.from(axis + 1));
}

// By integer tensors on neighbouring axes, which act as one index into those axes merged.
Value index(Arguments& a) {
  Node* x = a.tensor(0);
  const std::vector<Value>& indices = a.list(1);
  const int64_t first = std::ranges::find_if(indices, is_tensor) - indices.begin();
  const int64_t count = std::ranges::count_if(indices, is_tensor);
  require(count > 0 && std::ssize(indices) <= x->rank());
  Value merged = int64_t{0};
  for (int64_t axis = first; axis < first + count; ++axis) {
    require(is_tensor(indices[axis]), "its indices are not on neighbouring axes");
    require(a.dtype_of(indices[axis]) == DType::int64, "its indices are not int64");
    Node* given = a.tensor(indices[axis]);
    const auto wrap = [size = x->sizes[axis], n = given->sizes.product()](const void* from,
                                                                          const void*, void* to) {
      for (int64_t i = 0; i < n; ++i) {
        const int64_t at = static_cast<const int64_t*>(from)[i];
        if (at < -size || at >= size) return false;
        static_cast<int64_t*>(to)[i] = at < 0 ? at + size : at;
      }
      return true;
    };
    const Value wrapped = a.graph.add(op::Routine{wrap}, {given}, given->sizes, DType::int64);
    merged = axis == first
                 ? wrapped
                 : call(a, "add.Tensor",
                        {call(a, "mul.Scalar", {merged, x->sizes[axis]}), wrapped, int64_t{1}});
  }
  const Dims flat{x->sizes.from(first).first(count).product()};
  x = a.graph.reshape(x, x->sizes.first(first) + flat + x->sizes.from(first + count));
  return take(a, x, first, a.tensor(merged));
}

Value pad_any_rank(Arguments& a) {
  if (a.text(2) == "constant") {
    return call(a, "pad", {a[0], a[1], a[2], a.is_none(3) ? Value() : a[3]}, Version::hosted);
  }
  const bool reflects = a.text(2) == "reflect";
  require(reflects || a.text(2) == "replicate", "the engine has no such mode");
  Node* x = a.tensor(0);
  const Dims amounts = a.integers(1);
  require(amounts.size() % 2 == 0 && amounts.size() < 2 * x->rank());
  for (int i = 0; i < amounts.size(); i += 2) {
    const int64_t axis = x->rank() - 1 - i / 2;
    const int64_t size = x->sizes[axis];
    std::vector<Node*> parts{x};
    for (const bool after : {false, true}) {
      const int64_t amount = amounts[after ? i + 1 : i];
      require(amount >= 0 && (!reflects || amount < size));
      if (amount == 0) continue;
      Node* edge = reflects ? a.graph.slice(x, axis, after ? size - 1 - amount : 1, amount)
                            : a.graph.slice(x, axis, after ? size - 1 : 0, 1);
      edge = reflects ? a.graph.add(op::Flip{{axis}}, {edge}, edge->sizes, x->dtype)
                      : a.graph.expand(edge, x->sizes.with(axis, amount));
      parts.insert(after ? parts.end() : parts.begin(), edge);
    }
    x = a.graph.concat(std::move(parts), axis);
  }
  return x;
}

// A cache that grows starts empty.
Value concatenate_non_empty(Arguments& a) {
  std::vector<Value> parts = a.list(0);
  std::erase_if(parts, [&](const Value& part) { return a.sizes_of(part).product() == 0; });
  require(!parts.empty(), "a tensor is empty");
  const Dims& sizes = a.sizes_of(parts[0]);
  const int64_t axis = a.axis(1, sizes.size());
  for (const Value& part : a.list(0)) {
    const Dims& own = a.sizes_of(part);
    require(a.dtype_of(part) == a.dtype_of(parts[0]) &&
            (own == Dims{0} ||
             (own.size() == sizes.size() && own.with(axis, 0) == sizes.with(axis, 0))));
  }
  return call(a, "cat", {make_list(std::move(parts)), a[1]}, Version::hosted);
}

Value meshgrid(Arguments& a) {
  std::vector<Value> grids = a.list(0);
  const bool swaps = !a.is_none(1) && a.text(1) == "xy" && grids.size() > 1;
  if (swaps) std::swap(grids[0], grids[1]);
  Dims sizes;
  for (const Value& line : grids) sizes.push_back(a.sizes_of(line).product());
  for (int i = 0; i < sizes.size(); ++i) {
    const Dims column = Dims::filled(sizes.size(), 1).with(i, sizes[i]);
    grids[i] = a.graph.expand(a.graph.reshape(a.tensor(grids[i]), column), sizes);
  }
  if (swaps) std::swap(grids[0], grids[1]);
  return make_list(std::move(grids));
}

// The elements that `copy_` and `fill_` give their target.
Value overwritten(Arguments& a, const Value& source) {
  const DType dtype = a.dtype_of(a[0]);
  const Value tensor = is_tensor(source) ? source : tensor_of(source, dtype);
  return a.graph.expand(a.tensor(cast_to(a, tensor, dtype)), a.sizes_of(a[0]));
}

// The engine takes an `alpha` of 1 only.
Value add_multiple(Arguments& a, std::string_view name) {
  const Value term =
      a.number(2) == 1 ? a[1] : call(a, is_tensor(a[1]) ? "mul.Scalar" : "mul", {a[1], a[2]});
  return call(a, name, {a[0], term, int64_t{1}}, Version::hosted);
}

// The engine splits a tensor into few pieces only, since it would hand each to torch as a copy.
Value unbind_all(Arguments& a) {
  const int64_t count = a.sizes_of(a[0])[a.axis(1, a.sizes_of(a[0]).size())];
  require(count <= 1 << 16, "a list is too long");
  std::vector<Value> parts(count);
  for (int64_t i = 0; i < count; ++i) parts[i] = call(a, "select.int", {a[0], a[1], i});
  return make_list(std::move(parts));
}

}  // namespace

std::span<const Lowering> tensor_operators() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"add.Tensor add.Scalar", like_inputs,
       [](Arguments& a) { return add_multiple(a, "add.Tensor"); }},
      {"sub.Tensor sub.Scalar", like_inputs,
       [](Arguments& a) { return add_multiple(a, "sub.Tensor"); }},
      {"floor_divide floor_divide.Scalar", like_inputs, pairwise<kFloorQuotient, true>},
      {"div.Tensor_mode div.Scalar_mode", like_inputs, divide_with_rounding},
      {"remainder.Tensor remainder.Scalar", like_inputs,
       pairwise<[](auto x, auto y) { return floor_remainder(x, y); }, true>},
      {"minimum min.other", like_inputs, pairwise<kSmaller>},
      {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", like_inputs, raise_to_power},
      {"sin", like_inputs, of_reals<[](auto x) { return std::sin(x); }>},
      {"cos", like_inputs, of_reals<[](auto x) { return std::cos(x); }>},
      {"log", like_inputs, of_reals<[](auto x) { return std::log(x); }>},
      {"log1p", like_inputs, of_reals<[](auto x) { return std::log1p(x); }>},
      {"log10", like_inputs, of_reals<[](auto x) { return std::log10(x); }>},
      {"floor", like_inputs, of_reals<[](auto x) { return std::floor(x); }, true>},
      {"ceil", like_inputs, of_reals<[](auto x) { return std::ceil(x); }, true>},
      {"round", like_inputs, of_reals<[](auto x) { return std::nearbyint(x); }, true>},
      {"sqrt", like_inputs,
       [](Arguments& a) { return in_any_dtype<[](auto x) { return std::sqrt(x); }>(a, "sqrt"); }},
      {"exp", like_inputs,
       [](Arguments& a) { return in_any_dtype<[](auto x) { return std::exp(x); }>(a, "exp"); }},
      {"softplus", like_inputs,
       [](Arguments& a) {
         require(a.number(1) == 1 && a.number(2) == 20, "its beta is not 1, or its threshold 20");
         return of_reals<kSoftplus>(a);
       }},
      {"to.dtype", view, [](Arguments& a) { return convert<1>(a, "to.dtype"); }},
      {"to.device", view, [](Arguments& a) { return convert<2>(a, "to.device"); }},
      {"to.dtype_layout", view, [](Arguments& a) { return convert<1>(a, "to.dtype_layout"); }},
      {"_to_copy", like_inputs,
       [](Arguments& a) {
         return a.is_none(1) ? a[0] : call(a, "to.dtype", {a[0], a[1], false, false});
       }},
      {"cpu", view, [](Arguments& a) { return a[0]; }},
      {"sum", contiguous, [](Arguments& a) { return reduce_all(a, "sum.dim_IntList"); }},
      {"mean", contiguous, [](Arguments& a) { return reduce_all(a, "mean.dim"); }},
      {"max", contiguous, [](Arguments& a) { return reduce_all(a, "amax"); }},
      {"min", contiguous, [](Arguments& a) { return reduce_all(a, "amin"); }},
      {"any any.dim", contiguous, [](Arguments& a) { return reduce_truth(a, "amax"); }},
      {"all all.dim", contiguous, [](Arguments& a) { return reduce_truth(a, "amin"); }},
      {"cumsum", contiguous, cumulative_sum},
      {"tril", like_inputs, triangle<true>},
      {"triu", like_inputs, triangle<false>},
      {"outer", contiguous,
       [](Arguments& a) {
         require(a.sizes_of(a[0]).size() == 1 && a.sizes_of(a[1]).size() == 1);
         return call(a, "mul.Tensor", {call(a, "unsqueeze", {a[0], int64_t{1}}), a[1]});
       }},
      {"index_select", contiguous,
       [](Arguments& a) -> Value {
         require(a.sizes_of(a[2]).size() == 1);
         return take(a, a.tensor(0), a.axis(1, a.sizes_of(a[0]).size()), a.tensor(2));
       }},
      {"index.Tensor index.Tensor_hacked_twin", contiguous, index},
      {"pad", contiguous, pad_any_rank},
      {"cat concat", contiguous, concatenate_non_empty},
      {"meshgrid meshgrid.indexing", view, meshgrid},
      {"unbind.int", view, unbind_all},
      {"copy fill.Scalar fill.Tensor", like_inputs,
       [](Arguments& a) { return overwritten(a, a[1]); }},
      {"copy.Tensor copy.int copy.float", like_inputs,
       [](Arguments& a) { return overwritten(a, a[1]); }},
      {"zero", like_inputs, [](Arguments& a) { return overwritten(a, int64_t{0}); }},
  };
  return table;
}

}  // namespace jitney::engine::standalone
