#include "runtime/verify/comparison.h"

#include <iomanip>

#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/verify/elementwise.h"
#include "runtime/verify/loss.h"
#include "runtime/verify/magnitudes.h"

namespace jitney::verify {
namespace {

constexpr double kRoundingTolerance = 3e-2;
// A weak channel inherits rounding noise from the strong ones that it was computed beside, so its
// scale counts as at least this share of the tensor's median.
constexpr double kLeastScale = 1e-2;
// A few perturbed answers underestimate the largest rounding error, by up to about this factor.
constexpr double kNoiseFactor = 32;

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

// One output of the original: its values, and how far each moves when the original is perturbed.
struct Expected {
  at::Tensor values;
  std::function<at::Tensor()> noise;
};

// The largest error that exceeds the tolerance, if any does.
std::optional<double> excess(const at::Tensor& gaps, const Expected& expected, bool any_noise) {
  const double tolerance = tolerance_of(expected.values.scalar_type());
  const at::Tensor sizes = magnitudes_of(expected.values);
  const auto* gap = gaps.const_data_ptr<double>();
  const auto* size = sizes.const_data_ptr<double>();
  // Where the original has zeros, the errors stand in as magnitudes. Otherwise a mask's fill value
  // could be the only magnitude, and would set the scale.
  Magnitudes scales(sizes.where(sizes.ne(0), gaps));
  const double least_scale = kLeastScale * scales.whole().median;

  std::vector<int64_t> beyond;
  double worst = 0;
  bool may_be_noise = true;
  for (int64_t i = 0, count = gaps.numel(); i < count; ++i) {
    if (gap[i] <= tolerance * (size[i] + least_scale)) continue;
    const auto [least, greatest] = scales.around(i);
    if (gap[i] <= tolerance * (size[i] + least.lower_quartile)) continue;
    beyond.push_back(i);
    worst = std::max(worst, gap[i]);
    // Noise excuses only small errors, even in a model that amplifies changes in its last bits.
    may_be_noise = may_be_noise && gap[i] <= tolerance * (1 + size[i] + greatest.median);
  }
  if (beyond.empty()) return std::nullopt;
  if (!may_be_noise && !any_noise) return worst;

  const at::Tensor noises = expected.noise();
  const auto* noise = noises.const_data_ptr<double>();
  Magnitudes usual_noise(noises);
  const bool is_noise = std::ranges::all_of(beyond, [&](int64_t i) {
    return gap[i] <= kNoiseFactor * (noise[i] + usual_noise.around(i).least.median);
  });
  return is_noise ? std::nullopt : std::optional(worst);
}

// Compares the values of an output whose dtype and shape are right. Returns a phrase such as "has
// other values".
std::optional<std::string> value_difference(at::Tensor actual, const Expected& expected,
                                            Leniency leniency) {
  const at::Tensor& wanted = expected.values;
  if (actual.equal(wanted)) return std::nullopt;
  const bool pixels = wanted.scalar_type() == at::kByte || wanted.scalar_type() == at::kUInt16;
  std::string problem = "has other values";
  if (is_inexact(wanted)) {
    if (leniency.nan_spreads) actual = wanted.where(actual.isnan(), actual);
    const auto worst = excess(absolute_errors(actual, wanted), expected, leniency.any_noise);
    if (!worst) return std::nullopt;
    problem = c10::str("is off by up to ", std::setprecision(3), *worst);
  } else if (!pixels) {
    return problem;
  }
  const bool near = leniency.rounds && relative_error({actual}, {wanted}) <= kRoundingTolerance;
  return near ? std::nullopt : std::optional(problem);
}

// A number has no dtype of its own, so it may be matched by a tensor of any dtype of its kind.
c10::IValue in_form_of(const c10::IValue& actual, const c10::IValue& expected) {
  c10::IValue array = to_array(actual);
  if (!expected.isScalar() || !array.isTensor()) return array;
  const at::Tensor& tensor = array.toTensor();
  const bool fits = expected.isDouble() || !is_inexact(tensor);
  return fits ? tensor.to(to_array(expected).toTensor().scalar_type()) : tensor;
}

std::string form_of(const c10::IValue& array) {
  const bool nested = array.isTensor() && array.toTensor().is_nested();
  return describe(nested ? dense_cpu(array.toTensor()) : array);
}

at::Tensor noise_in(const std::vector<NamedValues>& answers, size_t index,
                    const at::Tensor& expected) {
  at::Tensor noise = magnitudes_of(expected).zero_();
  for (const NamedValues& answer : answers) {
    const c10::IValue other = index < answer.size() ? to_array(answer[index].value) : c10::IValue();
    if (!other.isTensor() || dense_cpu(other.toTensor()).sizes() != expected.sizes()) continue;
    noise = noise.maximum(absolute_errors(other.toTensor(), expected).nan_to_num_(0, 0));
  }
  return noise.contiguous();
}

}  // namespace

std::optional<std::string> difference(const NamedValues& actual, const NamedValues& expected,
                                      Leniency leniency, const PerturbedAnswers& perturbed) {
  if (actual.size() != expected.size()) {
    return c10::str("it returns ", actual.size(), " values instead of ", expected.size());
  }
  std::optional<std::vector<NamedValues>> others;
  for (size_t i = 0; i < actual.size(); ++i) {
    const std::string& name = actual[i].name;
    if (!name.empty() && !expected[i].name.empty() && name != expected[i].name) {
      return c10::str("it returns '", name, "' instead of '", expected[i].name, "'");
    }
    const std::string subject = name.empty() ? "its result " : "'" + name + "' ";
    const c10::IValue a = in_form_of(actual[i].value, expected[i].value);
    const c10::IValue e = to_array(expected[i].value);
    if (form_of(a) != form_of(e)) {
      return c10::str(subject, "is ", form_of(a), " instead of ", form_of(e));
    }
    if (!e.isTensor()) {
      if (a != e) return subject + "is other text";
      continue;
    }
    const at::Tensor wanted = dense_cpu(e.toTensor());
    const auto noise = [&] {
      if (!others) others = perturbed ? perturbed() : std::vector<NamedValues>();
      return noise_in(*others, i, wanted);
    };
    if (const auto problem = value_difference(dense_cpu(a.toTensor()), {wanted, noise}, leniency)) {
      return subject + *problem;
    }
  }
  return std::nullopt;
}

double largest_error(const NamedValues& actual, const NamedValues& expected) {
  double largest = 0;
  for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    const c10::IValue a = to_array(actual[i].value);
    const c10::IValue e = to_array(expected[i].value);
    if (!a.isTensor() || !e.isTensor() || e.toTensor().numel() == 0) continue;
    const at::Tensor gaps = absolute_errors(a.toTensor(), e.toTensor()).nan_to_num_(0, 0);
    largest = std::max(largest, gaps.max().item<double>());
  }
  return largest;
}

bool rounds_to_integers(std::string_view op) {
  return std::ranges::any_of(std::array{"jitney::quantized_", "quantized::", "aten::quantize",
                                        "aten::fake_quantize", "aten::fused_moving_avg_obs"},
                             [&](const char* prefix) { return op.starts_with(prefix); });
}

}  // namespace jitney::verify
