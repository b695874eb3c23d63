// Arithmetic on numbers, text, errors, and questions about a tensor that need none of its elements.
#include <charconv>
#include <functional>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/operators/division.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

bool are_integers(const Arguments& a) {
  return std::holds_alternative<int64_t>(a[0]) && std::holds_alternative<int64_t>(a[1]);
}

int64_t to_integer(double real) {
  require(std::abs(real) < 0x1p63, "a number is too large for an integer, or not finite");
  return static_cast<int64_t>(real);
}

// Integers wrap round, as torch's do.
template <class Operation>
Value wrapping(Arguments& a) {
  if (!are_integers(a)) return Operation()(real_of(a[0]), real_of(a[1]));
  return static_cast<int64_t>(
      Operation()(static_cast<uint64_t>(a.integer(0)), static_cast<uint64_t>(a.integer(1))));
}

Value add_numbers(Arguments& a) {
  if (!std::holds_alternative<std::string>(a[0])) return wrapping<std::plus<>>(a);
  require(a.text(0).size() + a.text(1).size() <= 1 << 16, "a text is too long");
  return a.text(0) + a.text(1);
}

template <auto Divide>
Value dividing(Arguments& a) {
  if (!are_integers(a)) return Divide(real_of(a[0]), real_of(a[1]));
  require(a.integer(1) != 0, "it divides by zero");
  return Divide(a.integer(0), a.integer(1));
}

template <class Compare>
Value ordering(Arguments& a) {
  return are_integers(a) ? Compare()(a.integer(0), a.integer(1))
                         : Compare()(real_of(a[0]), real_of(a[1]));
}

bool are_equal(const Value& first, const Value& second) {
  require(!is_tensor(first) && !is_tensor(second), "it compares tensors inside lists");
  const auto* left = std::get_if<ListPtr>(&first);
  const auto* right = std::get_if<ListPtr>(&second);
  if (left != nullptr && right != nullptr) {
    return std::ranges::equal((*left)->items, (*right)->items, are_equal);
  }
  const bool has_real =
      std::holds_alternative<double>(first) || std::holds_alternative<double>(second);
  return has_real ? real_of(first) == real_of(second) : first == second;
}

template <bool Largest>
Value extreme_number(Arguments& a) {
  const std::span<const Value> items = a.size() == 1 ? a.list(0) : a.values();
  require(!items.empty());
  Value best = items[0];
  bool has_real = false;
  for (const Value& item : items) {
    has_real = has_real || std::holds_alternative<double>(item);
    const Value is_better = call(a, Largest ? "gt.int" : "lt.int", {item, best});
    if (std::get<bool>(is_better)) best = item;
  }
  return has_real ? real_of(best) : best;
}

// A number, or the only element of a tensor that the tracer has read.
Value number_in(const Arguments& a) {
  const auto* tensor = std::get_if<ConstantPtr>(&a[0]);
  if (tensor == nullptr) return real_of(a[0]), a[0];
  require((*tensor)->sizes.product() == 1, "the tensor does not have exactly one element");
  return read_element((*tensor)->dtype, (*tensor)->pin());
}

Value as_integer(Arguments& a) {
  const Value number = number_in(a);
  return std::holds_alternative<int64_t>(number) ? number : to_integer(real_of(number));
}

template <auto Round>
Value rounded(Arguments& a) {
  return std::holds_alternative<int64_t>(a[0]) ? a[0] : to_integer(Round(real_of(a[0])));
}

void print(const Value& value, std::string& to) {
  if (const auto* text = std::get_if<std::string>(&value)) {
    to += *text;
  } else if (const auto* list = std::get_if<ListPtr>(&value)) {
    to += '[';
    for (const Value& item : (*list)->items) {
      if (&item != (*list)->items.data()) to += ", ";
      print(item, to);
    }
    to += ']';
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    to += std::to_string(*integer);
  } else if (const auto* real = std::get_if<double>(&value)) {
    char digits[32];
    to.append(digits, std::to_chars(digits, std::end(digits), *real).ptr);
  } else if (const auto* flag = std::get_if<bool>(&value)) {
    to += *flag ? "True" : "False";
  } else {
    to += is_tensor(value) ? describe(Arguments::dtype_of(value), Arguments::sizes_of(value))
                           : "None";
  }
  require(to.size() <= 1 << 16, "a text is too long");
}

Value format(Arguments& a) {
  std::string result;
  std::string_view rest = a.text(0);
  for (size_t i = 1, at = 0; (at = rest.find("{}")) != rest.npos; ++i) {
    print(a[i], result.append(rest.substr(0, at)));
    rest.remove_prefix(at + 2);
  }
  return result.append(rest);
}

Value range_length(Arguments& a) {
  const __int128 span = __int128{a.integer(1)} - a.integer(0);
  const int64_t step = a.integer(2);
  require(step != 0, "its step is zero");
  if (span == 0 || (span < 0) != (step < 0)) return int64_t{0};
  return static_cast<int64_t>((span + (span < 0 ? 1 : -1)) / step + 1);
}

Value nothing(Arguments&) { return make_list({}); }

}  // namespace

std::span<const Lowering> number_operators() {
  constexpr auto kKnown = Lowering::Result::structure;
  static const Lowering table[] = {
      {"add.* add", kKnown, add_numbers},
      {"sub.* sub", kKnown, wrapping<std::minus<>>},
      {"mul.* mul", kKnown, wrapping<std::multiplies<>>},
      {"div.* div", kKnown, [](Arguments& a) -> Value { return real_of(a[0]) / real_of(a[1]); }},
      {"floordiv.* floordiv", kKnown, dividing<[](auto x, auto y) {
         if constexpr (std::is_integral_v<decltype(x)>)
           return floor_quotient(x, y);
         else
           return std::floor(x / y);
       }>},
      {"remainder.* remainder", kKnown,
       dividing<[](auto x, auto y) { return floor_remainder(x, y); }>},
      {"pow.*", kKnown,
       [](Arguments& a) -> Value { return std::pow(real_of(a[0]), real_of(a[1])); }},
      {"neg.* neg.Scalar", kKnown,
       [](Arguments& a) { return call(a, "mul", {a[0], int64_t{-1}}); }},
      {"prim::abs", kKnown,
       [](Arguments& a) { return real_of(a[0]) < 0 ? call(a, "neg.int", {a[0]}) : a[0]; }},
      {"sqrt.* sqrt.Scalar", kKnown,
       [](Arguments& a) -> Value { return std::sqrt(real_of(a[0])); }},
      {"log.int log.float log.Scalar", kKnown,
       [](Arguments& a) -> Value { return std::log(real_of(a[0])); }},
      {"exp.* exp.Scalar", kKnown, [](Arguments& a) -> Value { return std::exp(real_of(a[0])); }},
      {"floor.* floor.Scalar", kKnown, rounded<[](double x) { return std::floor(x); }>},
      {"ceil.* ceil.Scalar", kKnown, rounded<[](double x) { return std::ceil(x); }>},
      {"prim::min", kKnown, extreme_number<false>},
      {"prim::max", kKnown, extreme_number<true>},
      {"eq.* eq", kKnown, [](Arguments& a) -> Value { return are_equal(a[0], a[1]); }},
      {"ne.* ne", kKnown, [](Arguments& a) -> Value { return !are_equal(a[0], a[1]); }},
      {"lt.* lt", kKnown, ordering<std::less<>>},
      {"le.* le", kKnown, ordering<std::less_equal<>>},
      {"gt.* gt", kKnown, ordering<std::greater<>>},
      {"ge.* ge", kKnown, ordering<std::greater_equal<>>},
      {"__contains__.int_list __contains__.float_list __contains__.str_list", kKnown,
       [](Arguments& a) -> Value {
         return std::ranges::any_of(a.list(0), [&](const Value& x) { return are_equal(x, a[1]); });
       }},
      {"__not__", kKnown, [](Arguments& a) -> Value { return !a.flag(0); }},
      {"__and__.bool", kKnown, [](Arguments& a) -> Value { return a.flag(0) && a.flag(1); }},
      {"__or__.bool", kKnown, [](Arguments& a) -> Value { return a.flag(0) || a.flag(1); }},
      {"__range_length", kKnown, range_length},
      {"__derive_index", kKnown,
       [](Arguments& a) { return call(a, "add", {a[1], call(a, "mul", {a[0], a[2]})}); }},
      {"Bool.* Bool.Tensor", kKnown,
       [](Arguments& a) -> Value { return real_of(number_in(a)) != 0; }},
      {"Int.* Int.Scalar Int.Tensor IntImplicit", kKnown, as_integer},
      {"Float.* Float.Scalar Float.Tensor FloatImplicit", kKnown,
       [](Arguments& a) -> Value { return real_of(number_in(a)); }},
      {"item ScalarImplicit _local_scalar_dense", kKnown,
       [](Arguments& a) { return number_in(a); }},
      {"prim::NumToTensor", kKnown,
       [](Arguments& a) -> Value {
         return std::holds_alternative<double>(a[0]) ? tensor_of(a[0], DType::float64)
                                                     : tensor_of(a[0]);
       }},
      {"prim::dtype", kKnown,
       [](Arguments& a) -> Value { return static_cast<int64_t>(a.dtype_of(a[0])); }},
      {"prim::device prim::type", kKnown, [](Arguments&) -> Value { return std::string("cpu"); }},
      {"prim::layout", kKnown, [](Arguments&) -> Value { return int64_t{0}; }},
      {"prim::is_cpu", kKnown, [](Arguments&) -> Value { return true; }},
      {"prim::is_cuda prim::is_nested prim::is_sparse prim::is_quantized prim::requires_grad "
       "is_complex is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled",
       kKnown, [](Arguments&) -> Value { return false; }},
      {"is_floating_point", kKnown,
       [](Arguments& a) -> Value { return kind_of(a.dtype_of(a[0])) == NumberKind::real; }},
      {"_unwrap_optional", kKnown,
       [](Arguments& a) { return require(!a.is_none(0), "its value is None"), a[0]; }},
      {"format", kKnown, format},
      {"warn", kKnown, nothing},
      {"prim::RaiseException", kKnown,
       [](Arguments& a) -> Value { throw Failure(JITNEY_REFUSED, a.text(0)); }},
  };
  return table;
}

}  // namespace jitney::engine::standalone
