#include "comparison.h"

#include <ATen/ops/isclose.h>

#include "text.h"
#include "values.h"

namespace jitney {
namespace {

constexpr double kLossyTolerance = 3e-2;

double tolerance_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return 1e-9;
    case at::kFloat:
      return 1e-4;
    case at::kHalf:
      return 1e-2;
    default:
      return 5e-2;
  }
}

bool same_values(const at::Tensor& actual, const at::Tensor& expected, bool lossy) {
  if (!expected.is_floating_point() && !expected.is_complex()) return actual.equal(expected);
  const at::ScalarType wide = expected.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor a = actual.to_dense().to(wide);
  const at::Tensor e = expected.to_dense().to(wide);
  const at::Tensor sizes = e.abs().nan_to_num(0, 0, 0);
  const double tolerance = tolerance_of(expected.scalar_type());
  const double typical = sizes.mean().nan_to_num().item<double>();
  if (at::isclose(a, e, tolerance, tolerance * typical, true).all().item<bool>()) return true;
  return lossy && a.sub(e).norm().item<double>() <= kLossyTolerance * sizes.norm().item<double>();
}

}  // namespace

std::optional<std::string> difference(const NamedValues& actual, const NamedValues& expected,
                                      bool lossy) {
  if (!std::ranges::equal(actual, expected, {}, &NamedValue::name, &NamedValue::name)) {
    return c10::str("it returns ", join_names(actual), " instead of ", join_names(expected));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const c10::IValue a = to_array(actual[i].value);
    const c10::IValue e = to_array(expected[i].value);
    if (describe(a) != describe(e)) {
      return c10::str("'", actual[i].name, "' is ", describe(a), " instead of ", describe(e));
    }
    if (a.isTensor() ? !same_values(a.toTensor(), e.toTensor(), lossy) : a != e) {
      return c10::str("'", actual[i].name, "' has other values");
    }
  }
  return std::nullopt;
}

}  // namespace jitney
