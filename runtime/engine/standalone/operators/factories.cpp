// Operators that make a tensor from numbers.
#include <cmath>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

std::optional<DType> dtype_at(const Arguments& a, size_t i) {
  if (a.is_none(i)) return std::nullopt;
  const auto dtype = static_cast<DType>(std::clamp<int64_t>(a.integer(i), -1, INT8_MAX));
  require(is_known(dtype), kUnknownDType);
  return dtype;
}

Value filled(Arguments& a, const Dims& sizes, const Value& number, std::optional<DType> dtype) {
  const ConstantPtr element = tensor_of(number, dtype);
  require(element->sizes.empty() &&
          std::ranges::all_of(sizes, [](int64_t n) { return n >= 0 && n <= INT32_MAX; }));
  if (sizes.product() > 0) return a.graph.expand(a.tensor(a.graph.literal(element)), sizes);
  auto empty = std::make_shared<OwnedTensor>(element->dtype, sizes);
  describe_constant(*empty, element->dtype, sizes);
  return empty;
}

template <int64_t Number>
Value constant_of_sizes(Arguments& a) {
  return filled(a, a.integers(0), Number, dtype_at(a, 1).value_or(DType::float32));
}

// With `Sizes`, they are the second argument. With a negative `Number`, the next one is the value.
template <bool Sizes, int64_t Number>
Value constant_like(Arguments& a) {
  constexpr size_t kNext = Sizes ? 2 : 1;
  return filled(a, Sizes ? a.integers(1) : a.sizes_of(a[0]), Number < 0 ? a[kNext] : Value(Number),
                dtype_at(a, Number < 0 ? kNext + 1 : kNext).value_or(a.dtype_of(a[0])));
}

// `Count` of the start, the end and the step are given.
template <size_t Count>
Value arange(Arguments& a) {
  std::vector<Value> given{int64_t{0}, int64_t{0}, int64_t{1}};
  for (size_t i = 0; i < Count; ++i) given[Count == 1 ? 1 : i] = a[i];
  const bool is_whole =
      std::ranges::none_of(given, [](const Value& x) { return std::holds_alternative<double>(x); });
  const DType dtype = dtype_at(a, Count).value_or(is_whole ? DType::int64 : DType::float32);
  const double start = real_of(given[0]);
  const double step = real_of(given[2]);
  const double length = std::ceil((real_of(given[1]) - start) / step);
  require(length >= 0 && length <= INT32_MAX && std::abs(start) + std::abs(step) * length < 0x1p53);
  require(kind_of(dtype) == NumberKind::real || (is_whole && dtype == DType::int64));
  const auto count = static_cast<int64_t>(length);
  if (count == 0) return filled(a, {0}, int64_t{0}, dtype);
  const auto write = [=](const void*, const void*, void* to) {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < count; ++i) {
        static_cast<T*>(to)[i] = static_cast<T>(start + step * static_cast<double>(i));
      }
    });
    return true;
  };
  return a.graph.add(op::Routine{write}, {}, {count}, dtype);
}

Value identity_matrix(Arguments& a) {
  const Value steps = call(a, "arange", {a[0]});
  const Value diagonal = call(a, "eq.Tensor", {call(a, "unsqueeze", {steps, int64_t{1}}), steps});
  const auto dtype = static_cast<int64_t>(dtype_at(a, 1).value_or(DType::float32));
  return call(a, "to.dtype", {diagonal, dtype, false, false});
}

}  // namespace

std::span<const Lowering> factory_operators() {
  constexpr auto kNew = Lowering::Result::contiguous;
  static const Lowering table[] = {
      {"zeros empty.memory_format", kNew, constant_of_sizes<0>},
      {"ones", kNew, constant_of_sizes<1>},
      {"full", kNew, [](Arguments& a) { return filled(a, a.integers(0), a[1], dtype_at(a, 2)); }},
      {"zeros_like empty_like", kNew, constant_like<false, 0>},
      {"ones_like", kNew, constant_like<false, 1>},
      {"full_like", kNew, constant_like<false, -1>},
      {"new_zeros new_empty", kNew, constant_like<true, 0>},
      {"new_ones", kNew, constant_like<true, 1>},
      {"new_full", kNew, constant_like<true, -1>},
      {"scalar_tensor", kNew,
       [](Arguments& a) -> Value {
         return tensor_of(a[0], dtype_at(a, 1).value_or(DType::float32));
       }},
      {"tensor tensor.* as_tensor.* as_tensor.list", kNew,
       [](Arguments& a) -> Value { return tensor_of(a[0], dtype_at(a, 1)); }},
      {"arange", kNew, arange<1>},
      {"arange.start", kNew, arange<2>},
      {"arange.start_step", kNew, arange<3>},
      {"eye", kNew, identity_matrix},
  };
  return table;
}

}  // namespace jitney::engine::standalone
