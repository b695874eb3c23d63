// sort, argsort and topk. NaN counts as the largest value.
#include <cmath>
#include <numeric>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

// Puts the positions of a row's `kept` first values in order. With `kept` of 0 it sorts the whole
// row, stably. Otherwise it takes the steps that torch's topk takes, so that ties fall the same
// way.
template <class T>
void order_row(const T* row, std::span<int64_t> positions, int64_t kept, bool descends) {
  const auto is_before = [&](int64_t i, int64_t j) {
    const T low = row[descends ? j : i];
    const T high = row[descends ? i : j];
    return low < high || (std::isnan(high) && !std::isnan(low));
  };
  const auto first = positions.begin();
  std::iota(first, positions.end(), 0);
  if (kept == 0) {
    std::ranges::sort(positions, [&](int64_t i, int64_t j) {
      return is_before(i, j) || (i < j && !is_before(j, i));
    });
  } else if (kept * 64 <= std::ssize(positions)) {
    std::partial_sort(first, first + kept, positions.end(), is_before);
  } else {
    std::nth_element(first, first + kept - 1, positions.end(), is_before);
    std::sort(first, first + kept - 1, is_before);
  }
}

// The values and their positions. The axis is argument `at`, and whether it descends the next.
Value ordered(Arguments& a, size_t at, int64_t kept) {
  const DType dtype = a.dtype_of(a[0]);
  require(dtype != DType::boolean);
  const int64_t axis = a.axis(at, a.sizes_of(a[0]).size());
  Node* x = a.graph.transpose(a.tensor(0), axis, -1);
  const int64_t length = x->sizes[-1];
  require(kept <= length, "k is larger than the axis");
  const auto run = [=, descends = a.flag(at + 1), count = x->sizes.product()](
                       const void* from, const void*, void* to) {
    with_element_type(dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < count; i += length) {
        const std::span positions(static_cast<int64_t*>(to) + i, static_cast<size_t>(length));
        order_row(static_cast<const T*>(from) + i, positions, kept, descends);
      }
    });
    return true;
  };
  Node* positions = a.graph.add(op::Routine{run}, {x}, x->sizes, DType::int64);
  if (kept > 0) positions = a.graph.slice(positions, x->rank() - 1, 0, kept);
  positions = a.graph.transpose(positions, axis, -1);
  return make_list({call(a, "gather", {a[0], axis, positions}), positions});
}

Value top_k(Arguments& a) {
  require(a.integer(1) > 0 && a.flag(4), "its result is empty or unsorted");
  return ordered(a, 2, a.integer(1));
}

template <size_t At>
Value sorted_positions(Arguments& a) {
  return std::get<ListPtr>(ordered(a, At, 0))->items[1];
}

}  // namespace

std::span<const Lowering> sorting_operators() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"topk", contiguous, top_k},
      {"sort", contiguous, [](Arguments& a) { return ordered(a, 1, 0); }},
      {"sort.stable", contiguous, [](Arguments& a) { return ordered(a, 2, 0); }},
      {"argsort", contiguous, sorted_positions<1>},
      {"argsort.stable", contiguous, sorted_positions<2>},
  };
  return table;
}

}  // namespace jitney::engine::standalone
