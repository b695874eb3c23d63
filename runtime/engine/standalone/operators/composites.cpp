// Tensor operators that are made of other operators.
#include <cmath>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

constexpr int64_t kOne = 1;

Value list_from(const Dims& numbers) { return make_list({numbers.begin(), numbers.end()}); }
Value plus(Arguments& a, const Value& x, const Value& y) {
  return call(a, "add.Tensor", {x, y, kOne});
}
Value minus(Arguments& a, const Value& x, const Value& y) {
  return call(a, "sub.Tensor", {x, y, kOne});
}
Value times(Arguments& a, const Value& x, const Value& y) { return call(a, "mul.Tensor", {x, y}); }
Value over(Arguments& a, const Value& x, const Value& y) { return call(a, "div.Tensor", {x, y}); }

Value summed(Arguments& a, const Value& x, const Value& axes, bool keeps_axes) {
  return call(a, "sum.dim_IntList", {x, axes, keeps_axes, Value()});
}

// No axes stand for all of them.
Value axes_at(const Arguments& a, size_t i) {
  if (a.is_none(i) || a.list(i).empty()) return list_from(Dims::axes(a.sizes_of(a[0]).size()));
  return a[i];
}

// For each slice, a power of two that keeps the squares of its deviations within a float's range.
Value scale_for_squares(Arguments& a, const Value& x, const Value& axes) {
  const Value peak = call(a, "amax", {call(a, "abs", {x}), axes, true});
  const Value up = call(a, "where.Scalar", {call(a, "lt.Scalar", {peak, 0x1p-32}), 0x1p76, 1.0});
  return call(a, "where.ScalarSelf", {call(a, "gt.Scalar", {peak, 0x1p44}), 0x1p-76, up});
}

// The variance, or its root. Takes `unbiased` alone, or axes, `unbiased` or a correction, and
// `keepdim`. torch computes in float64, so a result may be finite although its squares are not.
template <bool IsRoot>
Value dispersion(Arguments& a) {
  const bool has_axes = a.size() > 2;
  const Value axes = axes_at(a, has_axes ? 1 : 2);
  const size_t at = has_axes ? 2 : 1;
  const Value scale = scale_for_squares(a, a.floats(0), axes);
  const Value x = times(a, a[0], scale);
  const Value mean = call(a, "mean.dim", {x, axes, true, Value()});
  const Value sum = summed(a, call(a, "square", {minus(a, x, mean)}), axes, has_axes && a.flag(3));
  const int64_t count = a.sizes_of(x).product() / a.sizes_of(mean).product();
  const double freedom = static_cast<double>(count) - (a.is_none(at) ? 1 : a.number(at));
  const Value variance = over(a, sum, std::max(freedom, 0.0));
  const Value unit = a.graph.reshape(a.tensor(scale), a.sizes_of(sum));
  return over(a, IsRoot ? call(a, "sqrt", {variance}) : over(a, variance, unit), unit);
}

Value is_infinite(Arguments& a, const Value& x) {
  return call(a, "eq.Scalar", {call(a, "abs", {x}), double{INFINITY}});
}

Value log_sum_exp(Arguments& a) {
  Value largest = call(a, "amax", {a[0], a[1], true});
  largest = call(a, "masked_fill.Scalar", {largest, is_infinite(a, largest), 0.0});
  const Value sum = summed(a, call(a, "exp", {minus(a, a[0], largest)}), a[1], a.flag(2));
  return plus(a, call(a, "log", {sum}), a.graph.reshape(a.tensor(largest), a.sizes_of(sum)));
}

Value cosine_similarity(Arguments& a) {
  const Dims sizes = broadcast_sizes(a.sizes_of(a[0]), a.sizes_of(a[1]));
  const Value axes = make_list({a[2]});
  const auto unit = [&](size_t i) {
    const Value x = a.graph.expand(a.floats(i), sizes);
    const Value norm = call(a, "linalg_vector_norm", {x, int64_t{2}, axes, true, Value()});
    return over(a, x, call(a, "clamp_min", {norm, a[3]}));
  };
  return summed(a, times(a, unit(0), unit(1)), axes, false);
}

Value one_hot(Arguments& a) {
  require(a.integer(1) > 0, "its number of classes depends on data");
  const Value classes = call(a, "arange", {a[1]});
  const Dims& sizes = a.sizes_of(a[0]);
  const Value flat = a.graph.reshape(a.tensor(0), {sizes.product()});
  Node* checked = a.tensor(call(a, "gather", {classes, int64_t{0}, flat}));
  const Value marks = call(a, "eq.Tensor", {a.graph.reshape(checked, sizes + Dims{1}), classes});
  return a.converted(marks, DType::int64);
}

Value repeat_each(Arguments& a) {
  Node* x = a.tensor(0);
  if (a.is_none(2)) x = a.graph.reshape(x, {x->sizes.product()});
  const int64_t axis = a.is_none(2) ? 0 : a.axis(2, x->rank());
  const int64_t count = a.integer(1);
  require(count >= 1 && count <= INT32_MAX && a.is_none(3));
  const Dims spread = x->sizes.first(axis + 1) + Dims{1} + x->sizes.from(axis + 1);
  Node* repeated = a.graph.expand(a.graph.reshape(x, spread), spread.with(axis + 1, count));
  return a.graph.reshape(repeated, x->sizes.with(axis, x->sizes[axis] * count));
}

Value pixel_unshuffle(Arguments& a) {
  Node* x = a.tensor(0);
  const int64_t factor = a.integer(1);
  require(x->rank() >= 3 && factor >= 1 && x->sizes[-1] % factor == 0 &&
          x->sizes[-2] % factor == 0);
  const Dims outer = x->sizes.first(x->rank() - 2);
  const Dims plane{x->sizes[-2] / factor, x->sizes[-1] / factor};
  Node* cells = a.graph.reshape(x, {outer.product(), plane[0], factor, plane[1], factor});
  return a.graph.reshape(a.graph.permute(cells, {0, 2, 4, 1, 3}),
                         outer.with(-1, outer[-1] * factor * factor) + plane);
}

// The engine multiplies matrices only.
Value multiply_vectors_too(Arguments& a) {
  const bool is_row = a.sizes_of(a[0]).size() == 1;
  const bool is_column = a.sizes_of(a[1]).size() == 1;
  std::vector<Value> operands{a[0], a[1]};
  if (is_row) operands[0] = call(a, "unsqueeze", {a[0], int64_t{0}});
  if (is_column) operands[1] = call(a, "unsqueeze", {a[1], kOne});
  Node* y = a.tensor(call(a, "matmul", operands, Version::hosted));
  Dims sizes = y->sizes;
  if (is_row) sizes = sizes.without(sizes.size() - 2);
  return a.graph.reshape(y, is_column ? sizes.first(sizes.size() - 1) : sizes);
}

// x[mask] = number
Value fill_where_marked(Arguments& a) {
  require(a.list(1).size() == 1 && a.dtype_of(a.list(1)[0]) == DType::boolean &&
              a.sizes_of(a[2]).product() == 1 && !a.flag(3),
          "it does not put one value under one mask");
  const Dims& sizes = a.sizes_of(a[0]);
  Node* mask = a.tensor(a.list(1)[0]);
  require(mask->rank() <= sizes.size() && mask->sizes == sizes.first(mask->rank()) &&
          a.dtype_of(a[2]) == a.dtype_of(a[0]));
  mask = a.graph.reshape(mask, mask->sizes + Dims::filled(sizes.size() - mask->rank(), 1));
  Node* value = a.graph.reshape(a.tensor(2), Dims::filled(sizes.size(), 1));
  return call(a, "where.self", {mask, value, a[0]});
}

// A tensor of einsum's, with a letter for each axis.
struct Term {
  // Sums over the letters that `needed` lacks, and puts the others in its order.
  void arrange(Arguments& a, std::string_view needed) {
    for (size_t axis = letters.size(); axis-- > 0;) {
      if (needed.find(letters[axis]) != needed.npos) continue;
      x = a.tensor(summed(a, x, make_list({static_cast<int64_t>(axis)}), false));
      letters.erase(axis, 1);
    }
    Dims order;
    std::string ordered;
    for (const char letter : needed) {
      if (!has(letter)) continue;
      order.push_back(static_cast<int64_t>(letters.find(letter)));
      ordered += letter;
    }
    require(order.size() == x->rank());
    x = a.graph.permute(x, order);
    letters = ordered;
  }
  [[nodiscard]] bool has(char letter) const { return letters.find(letter) != letters.npos; }

  Node* x;
  std::string letters;
};

// An ellipsis becomes the last `count` of some digits, so that two of them align at their ends.
std::string letters_of(std::string text, int count) {
  std::erase(text, ' ');
  if (const size_t at = text.find("..."); at != text.npos) {
    require(count >= 0 && count <= Dims::kMaxRank);
    text.replace(at, 3, std::string_view("01234567").substr(Dims::kMaxRank - count));
  }
  const auto is_single = [&](char letter) { return std::ranges::count(text, letter) == 1; };
  require(text.size() <= Dims::kMaxRank && std::ranges::all_of(text, is_single),
          "it takes a diagonal");
  return text;
}

// One batched product of matrices, which keeps the letters of `needed`.
Term contract(Arguments& a, Term left, Term right, const std::string& needed) {
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char letter : left.letters) {
    const bool is_needed = needed.find(letter) != needed.npos;
    if (right.has(letter)) (is_needed ? batch : inner) += letter;
    if (!right.has(letter) && is_needed) rows += letter;
  }
  for (const char letter : right.letters) {
    if (!left.has(letter) && needed.find(letter) != needed.npos) columns += letter;
  }
  left.arrange(a, batch + rows + inner);
  right.arrange(a, batch + inner + columns);
  const Dims heights = left.x->sizes.from(std::ssize(batch)).first(std::ssize(rows));
  const Dims depths = left.x->sizes.last(std::ssize(inner));
  const Dims widths = right.x->sizes.last(std::ssize(columns));
  require(right.x->sizes.from(std::ssize(batch)).first(depths.size()) == depths,
          "it broadcasts an axis that it sums over");
  const auto matrices = [&](Node* x, const Dims& first, const Dims& second) {
    return a.graph.reshape(
        x, x->sizes.first(std::ssize(batch)) + Dims{first.product(), second.product()});
  };
  Node* y = a.tensor(
      call(a, "matmul", {matrices(left.x, heights, depths), matrices(right.x, depths, widths)}));
  return {a.graph.reshape(y, y->sizes.first(std::ssize(batch)) + heights + widths),
          batch + rows + columns};
}

Value einsum(Arguments& a) {
  const size_t arrow = a.text(0).find("->");
  require(arrow != std::string::npos, "its equation has no arrow");
  std::string rest = a.text(0).substr(0, arrow) + ',';
  std::vector<Term> terms;
  int most_unnamed = 0;
  for (const Value& operand : a.list(1)) {
    const size_t comma = rest.find(',');
    require(comma != rest.npos);
    const std::string text = rest.substr(0, comma);
    Node* x = a.floats(operand);
    const int unnamed = x->rank() - static_cast<int>(letters_of(text, 0).size());
    most_unnamed = std::max(most_unnamed, unnamed);
    terms.push_back({x, letters_of(text, unnamed)});
    require(std::ssize(terms.back().letters) == x->rank());
    rest.erase(0, comma + 1);
  }
  // Of a single tensor, torch may return a view.
  require(rest.empty() && terms.size() >= 2 && terms.size() <= 16, "it has only one operand");
  const std::string result = letters_of(a.text(0).substr(arrow + 2), most_unnamed);
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = result;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].letters;
    terms[0] = contract(a, terms[0], terms[i], needed);
  }
  terms[0].arrange(a, result);
  require(terms[0].letters == result);
  return terms[0].x;
}

}  // namespace

std::span<const Lowering> composite_operators() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"var var.dim var.correction", contiguous, dispersion<false>},
      {"std std.dim std.correction", contiguous, dispersion<true>},
      {"norm.Scalar", contiguous,
       [](Arguments& a) {
         return call(a, "norm.ScalarOpt_dim", {a[0], a[1], axes_at(a, 2), false});
       }},
      {"frobenius_norm.dim", contiguous,
       [](Arguments& a) {
         return call(a, "norm.ScalarOpt_dim", {a[0], int64_t{2}, axes_at(a, 1), a[2]});
       }},
      {"logsumexp", contiguous, log_sum_exp},
      {"cosine_similarity", contiguous, cosine_similarity},
      {"isnan", like_inputs, [](Arguments& a) { return call(a, "ne.Tensor", {a[0], a[0]}); }},
      {"isinf", like_inputs, [](Arguments& a) { return is_infinite(a, a[0]); }},
      {"isfinite", like_inputs,
       [](Arguments& a) {
         return call(a, "lt.Scalar", {call(a, "abs", {a[0]}), double{INFINITY}});
       }},
      {"addcmul", like_inputs,
       [](Arguments& a) { return plus(a, a[0], times(a, times(a, a[1], a[3]), a[2])); }},
      {"addcdiv", like_inputs,
       [](Arguments& a) { return plus(a, a[0], over(a, times(a, a[1], a[3]), a[2])); }},
      {"one_hot", contiguous, one_hot},
      {"repeat_interleave.self_int", contiguous, repeat_each},
      {"pixel_unshuffle", contiguous, pixel_unshuffle},
      {"matmul", contiguous, multiply_vectors_too},
      {"einsum", contiguous, einsum},
      {"index_put index_put.hacked_twin", like_inputs, fill_where_marked},
      {"swapaxes swapdims", view,
       [](Arguments& a) { return call(a, "transpose.int", {a[0], a[1], a[2]}); }},
      {"broadcast_to", view, [](Arguments& a) { return call(a, "expand", {a[0], a[1], false}); }},
      {"numpy_T numpy_T.a", view,
       [](Arguments& a) -> Value {
         Dims order = Dims::axes(a.sizes_of(a[0]).size());
         std::ranges::reverse(order);
         return a.graph.permute(a.tensor(0), order);
       }},
  };
  return table;
}

}  // namespace jitney::engine::standalone
