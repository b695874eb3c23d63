// Pooling and resizing. Each lists, for every output position along each axis, the inputs that it
// reads. Positions are computed in float32 as torch does, since a last bit can pick another pixel.
#include <cmath>

#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

using ResampleMode = kernels::Resample::Mode;
using ResampleAxis = op::Resample::Axis;

constexpr int64_t kMaxAxisTaps = 1 << 20;

// Calls list_taps(spatial axis, output position, add_tap), which returns the position's divisor.
template <class F>
Node* resample(Arguments& a, Node* x, ResampleMode mode, const Dims& outputs, const F& list_taps) {
  const int n = outputs.size();
  require(x->sizes[1] >= 4 || !a.has_host, "it has too few channels to fill a vector");
  op::Resample op{mode};
  for (int i = 0; i < n; ++i) {
    ResampleAxis& axis = op.axes[3 - n + i] = {{}, {}};
    for (int64_t at = 0; at < outputs[i]; ++at) {
      const int64_t first = std::ssize(axis.taps);
      const auto add_tap = [&](int64_t index, float weight) {
        require(std::ssize(axis.taps) < kMaxAxisTaps, "a tensor is too large");
        axis.taps.push_back({index, weight});
      };
      const auto divisor = static_cast<float>(list_taps(i, at, add_tap));
      require(std::ssize(axis.taps) > first);
      axis.windows.push_back({first, std::ssize(axis.taps), divisor});
    }
  }
  return a.graph.add(std::move(op), {x}, x->sizes.first(2) + outputs);
}

Node* batch_of_images(Arguments& a, int spatial) {
  Node* x = a.floats(0);
  require(x->rank() == spatial + 2, "its input has no batch axis");
  return x;
}

template <int N, ResampleMode Mode>
Value pool(Arguments& a) {
  constexpr bool kIsMax = Mode == ResampleMode::maximum;
  Node* x = batch_of_images(a, N);
  const Dims kernel = a.integers(1, N);
  const Dims stride = a.list(2).empty() ? kernel : a.integers(2, N);
  const Dims padding = a.integers(3, N);
  const Dims dilation = kIsMax ? a.integers(4, N) : Dims::filled(N, 1);
  const bool rounds_up = a.flag(kIsMax ? 5 : 4);
  const bool counts_padding = !kIsMax && a.flag(5);
  require(kIsMax || a.is_none(6));
  Dims outputs;
  for (int i = 0; i < N; ++i) {
    const WindowAxis axis{x->sizes[2 + i], kernel[i],   stride[i],
                          padding[i],      dilation[i], rounds_up ? stride[i] - 1 : 0};
    require(std::min({axis.kernel, axis.stride, axis.dilation}) > 0 && axis.padding >= 0 &&
            std::max({axis.kernel, axis.stride, axis.dilation}) < kMaxAxisTaps &&
            axis.padding <= axis.kernel / 2);
    require(axis.size + (kIsMax ? 2 * axis.padding : 0) >= axis.dilated_kernel());
    const int64_t count = axis.output_size();
    // The last window must start before the padding at the end.
    outputs.push_back(rounds_up && (count - 1) * axis.stride >= axis.size + axis.padding ? count - 1
                                                                                         : count);
  }
  return resample(a, x, Mode, outputs, [&](int i, int64_t at, const auto& add_tap) {
    const int64_t size = x->sizes[2 + i];
    int64_t divisor = 0;
    for (int64_t k = 0; k < kernel[i]; ++k) {
      const int64_t index = at * stride[i] - padding[i] + k * dilation[i];
      const bool is_inside = index >= 0 && index < size;
      if (is_inside) add_tap(index, 1);
      if (is_inside || (counts_padding && index < size + padding[i])) ++divisor;
    }
    return divisor;
  });
}

template <int N>
Value adaptive_average(Arguments& a) {
  Node* x = batch_of_images(a, N);
  const Dims outputs = a.integers(1);
  require(outputs.size() == N);
  if (outputs == Dims::filled(N, 1)) {
    return a.graph.add(op::Reduce{kernels::Reduce::Mode::mean}, {x}, x->sizes.first(2) + outputs);
  }
  require(outputs.product() > 0 && x->sizes.from(2).product() / outputs.product() <= 1024,
          "its sums are too long");
  return resample(a, x, ResampleMode::average, outputs,
                  [&](int i, int64_t at, const auto& add_tap) {
                    const int64_t first = at * x->sizes[2 + i] / outputs[i];
                    const int64_t end = ceil_div((at + 1) * x->sizes[2 + i], outputs[i]);
                    for (int64_t index = first; index < end; ++index) add_tap(index, 1);
                    return end - first;
                  });
}

struct Resize {
  bool is_linear;
  bool aligns_corners = false;
  Dims outputs = {};
  std::array<double, 3> factors = {};  // 0 where none was given.
};

Node* resize(Arguments& a, Node* x, const Resize& r) {
  for (int i = 0; i < r.outputs.size(); ++i) {
    // torch's kernels differ in whether they heed a factor that disagrees with the sizes.
    require(r.factors[i] == 0 || r.aligns_corners ||
                static_cast<double>(x->sizes[2 + i]) * r.factors[i] ==
                    static_cast<double>(r.outputs[i]),
            "its scale factor does not give a whole size");
  }
  const auto list_taps = [&](int i, int64_t at, const auto& add_tap) {
    const int64_t size = x->sizes[2 + i];
    const int64_t outputs = r.outputs[i];
    const auto ratio = [](int64_t from, int64_t to) {
      return static_cast<float>(from) / static_cast<float>(to);
    };
    const float step = r.aligns_corners    ? (outputs > 1 ? ratio(size - 1, outputs - 1) : 0)
                       : r.factors[i] != 0 ? static_cast<float>(1 / r.factors[i])
                                           : ratio(size, outputs);
    const auto place = static_cast<float>(at);
    const float position = !r.is_linear || r.aligns_corners
                               ? place * step
                               : std::max(std::fma(step, place + 0.5F, -0.5F), 0.0F);
    const int64_t index = size == outputs ? at : std::min(static_cast<int64_t>(position), size - 1);
    const float fraction =
        size == outputs ? 0 : std::clamp(position - static_cast<float>(index), 0.0F, 1.0F);
    add_tap(index, r.is_linear ? 1 - fraction : 1);
    if (r.is_linear) add_tap(size == outputs ? index : std::min(index + 1, size - 1), fraction);
    return 1;
  };
  return resample(a, x, r.is_linear ? ResampleMode::weighted : ResampleMode::maximum, r.outputs,
                  list_taps);
}

// Sets the sizes from an argument that is a list of factors, or one for all axes.
void set_factors(Resize& r, const Node& x, const Value& given) {
  const auto* list = std::get_if<ListPtr>(&given);
  require(list == nullptr || std::ssize((*list)->items) == x.rank() - 2);
  for (int i = 0; i < x.rank() - 2; ++i) {
    const auto* factor = std::get_if<double>(list == nullptr ? &given : &(*list)->items[i]);
    require(factor != nullptr && *factor > 0 && *factor < kMaxAxisTaps);
    r.factors[i] = *factor;
    r.outputs.push_back(static_cast<int64_t>(static_cast<double>(x.sizes[2 + i]) * *factor));
  }
}

// Takes the overloads with a factor for each axis, and those with sizes or a list of factors.
template <int N, bool Linear>
Value upsample(Arguments& a) {
  Node* x = batch_of_images(a, N);
  constexpr size_t kFactors = Linear ? 3 : 2;
  Resize r{Linear, Linear && a.flag(2)};
  if (a.is_none(1)) {
    set_factors(r, *x, a[kFactors]);
  } else {
    r.outputs = a.integers(1);
    require(r.outputs.size() == N);
    for (int i = 0; i < N; ++i) r.factors[i] = a.is_none(kFactors + i) ? 0 : a.number(kFactors + i);
  }
  return resize(a, x, r);
}

// What scripting makes of torch.nn.functional.interpolate.
Value interpolate(Arguments& a) {
  Node* x = a.floats(0);
  const int n = x->rank() - 2;
  require(n >= 1 && n <= 3 && a.is_none(1) != a.is_none(2) && !a.flag(6));
  const bool is_linear = a.text(3) == std::array{"linear", "bilinear", "trilinear"}[n - 1];
  require(is_linear || (a.text(3) == "nearest" && a.is_none(4)), "the engine has no such mode");
  Resize r{is_linear, !a.is_none(4) && a.flag(4)};
  if (a.is_none(1)) {
    set_factors(r, *x, a[2]);
    for (int i = 0; i < n; ++i) require(r.factors[i] == std::floor(r.factors[i]));
  } else {
    r.outputs =
        std::holds_alternative<int64_t>(a[1]) ? Dims::filled(n, a.integer(1)) : a.integers(1);
    require(r.outputs.size() == n);
  }
  return resize(a, x, r);
}

}  // namespace

std::span<const Lowering> resampling_lowerings() {
  constexpr auto kNew = Lowering::Result::like_inputs;
  static const Lowering table[] = {
      {"max_pool1d", kNew, pool<1, ResampleMode::maximum>, true},
      {"max_pool2d", kNew, pool<2, ResampleMode::maximum>, true},
      {"max_pool3d", kNew, pool<3, ResampleMode::maximum>, true},
      {"avg_pool1d", kNew, pool<1, ResampleMode::average>},
      {"avg_pool2d", kNew, pool<2, ResampleMode::average>},
      {"avg_pool3d", kNew, pool<3, ResampleMode::average>},
      {"adaptive_avg_pool1d", kNew, adaptive_average<1>},
      {"adaptive_avg_pool2d", kNew, adaptive_average<2>},
      {"adaptive_avg_pool3d", kNew, adaptive_average<3>},
      {"upsample_nearest1d upsample_nearest1d.vec", kNew, upsample<1, false>, true},
      {"upsample_nearest2d upsample_nearest2d.vec", kNew, upsample<2, false>, true},
      {"upsample_nearest3d upsample_nearest3d.vec", kNew, upsample<3, false>, true},
      {"upsample_linear1d upsample_linear1d.vec", kNew, upsample<1, true>},
      {"upsample_bilinear2d upsample_bilinear2d.vec", kNew, upsample<2, true>},
      {"upsample_trilinear3d upsample_trilinear3d.vec", kNew, upsample<3, true>},
      {"__interpolate __interpolate.size_list __interpolate.scale_list "
       "__interpolate.size_list_scale_list",
       kNew, interpolate},
  };
  return table;
}

}  // namespace jitney::engine
