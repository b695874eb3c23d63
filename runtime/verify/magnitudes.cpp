#include "runtime/verify/magnitudes.h"

#include <algorithm>
#include <cmath>

namespace jitney::verify {
namespace {

constexpr int64_t kWholeSampleSize = 1024;
constexpr int64_t kSliceSampleSize = 64;
constexpr size_t kLeastDistinctValues = 8;
// Values above a jump by this factor are of another kind than those below it.
constexpr double kJump = 64;

// The sorted, distinct values in an even sample of read(0) to read(count - 1).
template <class F>
std::vector<double> sample(int64_t count, int64_t most, const F& read) {
  // A large prime step cannot coincide with the tensor's strides.
  constexpr int64_t kStep = 2654435761;
  std::vector<double> values;
  for (int64_t i = 0; i < std::min(count, most); ++i) {
    const double value = read(i * kStep % count);
    if (value > 0 && std::isfinite(value)) values.push_back(value);
  }
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

Quantiles quantiles_of(const std::vector<double>& sorted) {
  if (sorted.empty()) return {};
  // The first few values may lie far below the rest by chance.
  size_t last = std::max(sorted.size() / 10, std::min<size_t>(2, (sorted.size() - 1) / 4));
  while (last + 1 < sorted.size() && sorted[last + 1] < kJump * sorted[last]) ++last;
  return {sorted[last / 4], sorted[last / 2]};
}

}  // namespace

Magnitudes::Magnitudes(at::Tensor magnitudes)
    : magnitudes_(std::move(magnitudes)), slices_(magnitudes_.dim()) {
  const auto* data = magnitudes_.const_data_ptr<double>();
  whole_ = quantiles_of(
      sample(magnitudes_.numel(), kWholeSampleSize, [&](int64_t i) { return data[i]; }));
}

Magnitudes::Range Magnitudes::around(int64_t index) {
  std::optional<Range> range;
  for (int64_t axis = 0; axis < magnitudes_.dim(); ++axis) {
    const int64_t size = magnitudes_.size(axis);
    if (size == 1) continue;
    const auto& own = slice(axis, index / magnitudes_.stride(axis) % size);
    if (!own) continue;
    if (!range) range = {*own, *own};
    for (double Quantiles::* part : {&Quantiles::lower_quartile, &Quantiles::median}) {
      range->least.*part = std::min(range->least.*part, (*own).*part);
      range->greatest.*part = std::max(range->greatest.*part, (*own).*part);
    }
  }
  return range.value_or(Range{whole_, whole_});
}

const std::optional<Quantiles>& Magnitudes::slice(int64_t axis, int64_t position) {
  const auto [entry, is_new] = slices_[axis].try_emplace(position);
  if (is_new) {
    const auto* data = magnitudes_.const_data_ptr<double>();
    const int64_t size = magnitudes_.size(axis);
    const int64_t inner = magnitudes_.stride(axis);
    const auto values = sample(magnitudes_.numel() / size, kSliceSampleSize, [&](int64_t i) {
      return data[(i / inner * size + position) * inner + i % inner];
    });
    if (values.size() >= kLeastDistinctValues) entry->second = quantiles_of(values);
  }
  return entry->second;
}

}  // namespace jitney::verify
