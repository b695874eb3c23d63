#include "runtime/verify/probes.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/common/text.h"

namespace jitney::verify {
namespace {

using at::Tensor;
using c10::IValue;

// Bounds on what a model's own constants may suggest.
constexpr int64_t kMaxSize = 1024;
constexpr int64_t kMaxElements = int64_t{1} << 22;
constexpr double kMaxScalar = 4096;
constexpr int64_t kMaxCalls = 70;
constexpr size_t kMaxThresholds = 8;

// The axes that share a name, and their size in the example.
struct Dimension {
  std::string name;
  std::vector<Axis> axes;
  int64_t size;
  int64_t elements;  // The element count of the first input that has this dimension.
};

std::vector<Dimension> dimensions_of(const NamedValues& example, const FreeAxes& free) {
  std::vector<Dimension> dimensions;
  for (const auto& [axis, name] : free) {
    const auto input = std::ranges::find(example, axis.first, &NamedValue::name);
    TORCH_CHECK(input != example.end(), "there is no input '", axis.first, "'");
    const Tensor& x = input->value.toTensor();
    if (x.size(axis.second) == 0) continue;
    auto known = std::ranges::find(dimensions, name, &Dimension::name);
    if (known == dimensions.end()) {
      known = dimensions.insert(known, {name, {}, x.size(axis.second), x.numel()});
    }
    known->axes.push_back(axis);
  }
  return dimensions;
}

NamedValues with_value(NamedValues inputs, size_t index, IValue value) {
  inputs[index].value = std::move(value);
  return inputs;
}

bool holds_floats(const NamedValue& input) {
  return input.value.isTensor() && input.value.toTensor().is_floating_point();
}

std::vector<IValue> other_lists(const c10::impl::GenericList& list) {
  if (list.empty() || list.get(0).isString()) return {};
  c10::impl::GenericList reversed = list.copy();
  c10::impl::GenericList longer = list.copy();
  c10::impl::GenericList shorter = list.copy();
  c10::impl::GenericList raised = list.copy();
  for (size_t i = 0; i < list.size(); ++i) {
    const IValue& item = list.get(i);
    reversed.set(list.size() - 1 - i, item);
    if (item.isInt() && item.toInt() < INT64_MAX) raised.set(i, item.toInt() + 1);
    if (item.isDouble()) raised.set(i, item.toDouble() + 1);
  }
  longer.push_back(list.get(list.size() - 1));
  if (list.size() > 1) shorter.pop_back();
  return {reversed, longer, shorter, raised};
}

// Other values for an input that is a number or a list of numbers. Some may repeat.
std::vector<IValue> other_scalars(const IValue& value, const std::vector<double>& thresholds) {
  if (value.isBool()) return {!value.toBool()};
  if (value.isList()) return other_lists(value.toList());
  if (!value.isInt() && !value.isDouble()) return {};
  const double usual = value.toScalar().toDouble();
  const bool integer = value.isInt();
  std::vector<double> others{usual / 2, 2 * usual + 0.25, -usual, 0, 1};
  if (integer) others = {usual + 1, usual - 1, 2 * usual, std::floor(usual / 2), 0, 1, -1};
  for (const double t : thresholds) {
    if (std::abs(t) > std::max(kMaxScalar, 4 * std::abs(usual))) continue;
    for (const int step : {-1, 0, 1}) others.push_back(integer ? t + step : t * (1 + step / 4.0));
  }
  std::vector<IValue> values;
  for (const double other : others) {
    if (!integer) values.emplace_back(other);
    if (integer && std::abs(other) < 0x1p63) values.emplace_back(static_cast<int64_t>(other));
  }
  return values;
}

class ProbeMaker {
 public:
  ProbeMaker(const NamedValues& example, const ProbeOptions& options)
      : example_(example), options_(options), dimensions_(dimensions_of(example, options.free)) {
    std::ranges::copy_if(options.thresholds, std::back_inserter(thresholds_),
                         [](double t) { return std::abs(t) > 1 && std::abs(t) < 0x1p31; });
    std::ranges::sort(thresholds_, {}, [](double t) { return std::pair(std::abs(t), t); });
    thresholds_.resize(std::min(thresholds_.size(), kMaxThresholds));
  }

  std::vector<Probe> make() && {
    add({"the example", {example_}, {}, true});
    for (const Dimension& dimension : dimensions_) add_sizes(dimension);
    add_sizes_together();
    add_scalars();
    add_values();
    return options_.stateful ? repeated() : std::move(probes_);
  }

 private:
  void add(Probe probe) {
    if (labels_.insert(probe.label).second) probes_.push_back(std::move(probe));
  }

  void add_sizes(const Dimension& dimension) {
    const int64_t size = dimension.size;
    std::vector<int64_t> others{size + 1, 2 * size, size / 2, 1, 2, size + 3};
    for (const double t : thresholds_) {
      for (const int step : {-1, 0, 1}) {
        const int64_t other = static_cast<int64_t>(t) + step;
        const bool small = t <= kMaxSize && dimension.elements / size * other <= kMaxElements;
        if (small) others.push_back(other);
      }
    }
    for (const int64_t other : others) {
      if (other < 1 || other == size) continue;
      add({c10::str(dimension.name, " = ", other),
           {resized_and_varied(example_, dimension.axes, other)},
           {dimension.name}});
    }
  }

  // Dimensions of one size may have to stay equal, and any two may interact.
  void add_sizes_together() {
    if (dimensions_.size() < 2) return;
    std::map<int64_t, std::vector<Dimension>> by_size;
    for (const Dimension& dimension : dimensions_) by_size[dimension.size].push_back(dimension);
    for (const auto& [size, equal] : by_size) {
      for (const int64_t other : {2 * size, int64_t{1}}) {
        if (equal.size() < 2) continue;
        Probe probe{"", {example_}};
        for (const Dimension& dimension : equal) {
          probe.label += dimension.name + " = ";
          resize(probe, dimension, other);
        }
        probe.label += std::to_string(other);
        add(std::move(probe));
      }
    }
    Probe probe{"other sizes of " + join_names(dimensions_), {example_}};
    for (const Dimension& dimension : dimensions_) resize(probe, dimension, dimension.size + 2);
    add(std::move(probe));
  }

  static void resize(Probe& probe, const Dimension& dimension, int64_t size) {
    probe.calls[0] = resized_and_varied(probe.calls[0], dimension.axes, size);
    probe.resizes.insert(dimension.name);
  }

  void add_scalars() {
    for (size_t i = 0; i < example_.size(); ++i) {
      const auto& [name, usual] = example_[i];
      for (const IValue& other : other_scalars(usual, thresholds_)) {
        if (other != usual) add({c10::str(name, " = ", other), {with_value(example_, i, other)}});
      }
    }
    for (Probe& probe : proportional_probes(example_, options_.free)) add(std::move(probe));
  }

  void add_values() {
    for (size_t i = 0; i < example_.size(); ++i) {
      if (!example_[i].value.isTensor()) continue;
      const Tensor x = example_[i].value.toTensor().detach();
      const auto add_as = [&](const std::string& label, const Tensor& values) {
        add({label, {with_value(example_, i, values)}, {}, true});
      };
      const std::string& name = example_[i].name;
      int number = 0;
      for (const Tensor& other : other_values(x)) {
        add_as(c10::str("other values of ", name, " (", ++number, ")"), other);
      }
      if (!x.is_floating_point() || x.layout() != at::kStrided) continue;
      add_as("tiny values of " + name, x.mul(1e-3));
      const double beyond = thresholds_.empty() ? 0 : 4 * std::abs(thresholds_.back());
      for (const double scale : {beyond, -beyond}) {
        if (beyond <= 4 * 255) break;  // other_values() goes that far.
        add_as(c10::str("values of ", name, " beyond ", scale), x.abs().add(1).mul(scale));
      }
      if (!options_.nan || x.numel() == 0) continue;
      const Tensor with_nan = x.clone(at::MemoryFormat::Contiguous);
      with_nan.view(-1)[x.numel() / 3].fill_(NAN);
      add_as("a NaN in " + name, with_nan);
    }
  }

  [[nodiscard]] std::vector<Probe> repeated() const {
    std::vector<Probe> probes;
    for (const auto& [label, calls, resizes, same_form] : probes_) {
      const NamedValues& call = calls.front();
      probes.push_back({label + ", three times", {call, call, call}, resizes, same_form});
      if (same_form) continue;
      probes.push_back({"the example and then " + label, {example_, call, call}, resizes});
    }
    // Long enough to fill a buffer, or for a counter to pass a limit.
    int64_t count = 12;
    for (const double t : thresholds_) count = std::max(count, static_cast<int64_t>(t));
    count = std::min(count + 3, kMaxCalls);
    Probe& run = probes.emplace_back(Probe{c10::str(count, " calls"), {}, {}, true});
    for (int64_t step = 0; step < count; ++step) {
      const double factor = 1 - static_cast<double>(step) / static_cast<double>(2 * count);
      for (NamedValue& input : run.calls.emplace_back(example_)) {
        if (holds_floats(input)) input.value = input.value.toTensor().mul(factor);
      }
    }
    return probes;
  }

  const NamedValues& example_;
  const ProbeOptions& options_;
  std::vector<Dimension> dimensions_;
  std::vector<double> thresholds_;  // Smallest first.
  std::set<std::string> labels_;
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Probe> make_probes(const NamedValues& example, const ProbeOptions& options) {
  return ProbeMaker(example, options).make();
}

std::vector<Probe> proportional_probes(const NamedValues& example, const FreeAxes& free) {
  std::vector<Probe> probes;
  for (size_t i = 0; i < example.size(); ++i) {
    const auto& [name, value] = example[i];
    if (!value.isInt() || value.toInt() < 2 || value.toInt() > INT32_MAX) continue;
    for (const int64_t other : {2 * value.toInt(), value.toInt() / 2}) {
      for (const Dimension& dimension : dimensions_of(example, free)) {
        const int64_t size = dimension.size * other / value.toInt();
        if (size == 0) continue;
        probes.push_back({c10::str(name, " = ", other, " and ", dimension.name, " = ", size),
                          {resized_and_varied(with_value(example, i, other), dimension.axes, size)},
                          {dimension.name}});
      }
    }
  }
  return probes;
}

}  // namespace jitney::verify
