#include "runtime/verify/loss.h"

#include <ATen/ops/real.h>

#include <cmath>
#include <map>

#include "runtime/common/values.h"
#include "runtime/verify/elementwise.h"
#include "runtime/verify/magnitudes.h"

namespace jitney::verify {
namespace {

// Channels within this factor of each other are measured together.
constexpr double kBandWidth = 16;
// A channel of n values is 1/k of the usual size by chance about once in k^n times. It counts as a
// small channel only at odds longer than these.
constexpr double kOdds = 1e6;
// A value this many times the median that comes through unchanged is a mask's fill.
constexpr double kFillFactor = 256;

struct Sums {
  double squared_gap = 0;
  double squared_size = 0;
  double count = 0;  // Of expected values that are not zero.
  double total = 0;  // Of the expected values, with their signs.

  void add(const Sums& other) {
    squared_gap += other.squared_gap;
    squared_size += other.squared_size;
    count += other.count;
    total += other.total;
  }
  [[nodiscard]] double scale() const { return count == 0 ? 0 : std::sqrt(squared_size / count); }
  [[nodiscard]] bool is_nearly_constant() const {
    return total * total > 0.8 * count * squared_size;
  }
  [[nodiscard]] double error() const {
    return squared_gap == 0 ? 0 : std::sqrt(squared_gap / squared_size);
  }
};

double worst_band(const std::vector<Sums>& channels) {
  const double top = std::ranges::max(channels, {}, &Sums::scale).scale();
  const auto level_of = [&](const Sums& channel) {
    const double ratio = channel.count == 0 ? 1 : top / channel.scale();
    const bool small = std::isfinite(ratio) && std::pow(ratio, channel.count) > kOdds;
    return small ? static_cast<int>(std::log(ratio) / std::log(kBandWidth)) : 0;
  };
  const auto has_large_constant = [&](double sign) {
    return std::ranges::any_of(channels, [&](const Sums& channel) {
      return level_of(channel) == 0 && channel.is_nearly_constant() && channel.total * sign > 0;
    });
  };
  const bool straddles_zero = has_large_constant(1) && has_large_constant(-1);
  const auto small_count = static_cast<double>(std::ranges::count_if(channels, level_of));

  std::map<int, Sums> bands;
  for (const Sums& channel : channels) {
    // A nearly constant channel is one value, however many rows repeat it. That may lie near zero
    // by chance where others lie on both sides of zero, or where it is one among many.
    const bool by_chance =
        channel.is_nearly_constant() &&
        (straddles_zero ||
         top * small_count < kBandWidth * channel.scale() * static_cast<double>(channels.size()));
    bands[by_chance ? 0 : level_of(channel)].add(channel);
  }
  double worst = 0;
  for (const auto& [level, band] : bands) worst = std::max(worst, band.error());
  return worst;
}

// Collects one output over all samples.
struct OutputSamples {
  std::vector<at::Tensor> actual, expected;
  // The number of values that are not floats, and below, how many of them changed.
  int64_t count = 0;
  int64_t changed = 0;

  // False if the two cannot be compared.
  bool add(const c10::IValue& a, const c10::IValue& e) {
    if (a.isTensor() != e.isTensor()) return false;
    if (!e.isTensor()) {
      ++count;
      changed += a != e ? 1 : 0;
      return true;
    }
    const at::Tensor got = dense_cpu(a.toTensor());
    const at::Tensor wanted = dense_cpu(e.toTensor());
    if (got.sizes() != wanted.sizes()) return false;
    if (is_inexact(wanted)) {
      actual.push_back(got);
      expected.push_back(wanted);
    } else {
      count += wanted.numel();
      changed += got.ne(wanted).sum().item<int64_t>();
    }
    return true;
  }

  [[nodiscard]] double error() const {
    const double share = count == 0 ? 0 : static_cast<double>(changed) / static_cast<double>(count);
    return std::max(share, relative_error(actual, expected));
  }

  [[nodiscard]] bool may_hold_scores() const {
    return !expected.empty() && std::ranges::all_of(expected, [](const at::Tensor& x) {
      return x.is_floating_point() && (x.dim() == 1 || x.dim() == 2) && x.size(-1) > 1;
    });
  }
};

}  // namespace

double relative_error(const std::vector<at::Tensor>& actual,
                      const std::vector<at::Tensor>& expected) {
  Sums whole;
  std::map<std::pair<int64_t, int64_t>, std::vector<Sums>> channels;  // By axis, and its size.
  for (size_t sample = 0; sample < expected.size(); ++sample) {
    const at::Tensor gaps = absolute_errors(actual[sample], expected[sample]);
    const at::Tensor sizes = magnitudes_of(expected[sample]);
    if (sizes.numel() == 0) continue;
    const double fill = kFillFactor * Magnitudes(sizes).whole().median;
    sizes.masked_fill_(sizes.gt(fill).logical_and_(gaps.eq(0)), 0);
    const at::Tensor negative = at::real(widened(expected[sample])).lt(0);
    // In the order of the members of Sums.
    const at::Tensor terms[] = {gaps.square(), sizes.square(), sizes.ne(0).to(at::kDouble),
                                sizes.neg().where(negative, sizes).contiguous()};
    whole.add({terms[0].sum().item<double>(), terms[1].sum().item<double>()});
    for (int64_t axis = 0; axis < sizes.dim(); ++axis) {
      const int64_t size = sizes.size(axis);
      if (size == 1) continue;
      const auto totals = [&](const at::Tensor& term) {
        return term.view({-1, size, sizes.stride(axis)}).sum({0, 2});
      };
      const at::Tensor sums[] = {totals(terms[0]), totals(terms[1]), totals(terms[2]),
                                 totals(terms[3])};
      std::vector<Sums>& along = channels.try_emplace({axis, size}, size).first->second;
      for (int64_t i = 0; i < size; ++i) {
        along[i].add({sums[0].const_data_ptr<double>()[i], sums[1].const_data_ptr<double>()[i],
                      sums[2].const_data_ptr<double>()[i], sums[3].const_data_ptr<double>()[i]});
      }
    }
  }
  double worst = whole.error();
  for (const auto& [axis, along] : channels) worst = std::max(worst, worst_band(along));
  return worst;
}

Loss measure_loss(std::span<const NamedValues> actual, std::span<const NamedValues> expected) {
  if (actual.size() != expected.size()) return {.error = kInfinity};
  std::vector<OutputSamples> columns;
  for (size_t sample = 0; sample < expected.size(); ++sample) {
    if (actual[sample].size() != expected[sample].size()) return {.error = kInfinity};
    columns.resize(std::max(columns.size(), expected[sample].size()));
    for (size_t i = 0; i < expected[sample].size(); ++i) {
      if (!columns[i].add(to_array(actual[sample][i].value), to_array(expected[sample][i].value))) {
        return {.error = kInfinity};
      }
    }
  }
  Loss loss;
  for (const OutputSamples& column : columns) loss.error = std::max(loss.error, column.error());
  const auto scores = std::ranges::find_if(columns, &OutputSamples::may_hold_scores);
  for (size_t i = 0; scores != columns.end() && i < scores->expected.size(); ++i) {
    const at::Tensor changed = scores->actual[i].argmax(-1).ne(scores->expected[i].argmax(-1));
    loss.choices += changed.numel();
    loss.changed_choices += changed.sum().item<int64_t>();
  }
  return loss;
}

}  // namespace jitney::verify
