// The operator that stands for scaled_dot_product_attention. It takes the usual cases of torch's
// fused CPU kernel, and gives that one's strides. All else goes to torch.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "ops/torch/adapter.h"
#include "ops/torch/dense/packing.h"

namespace jitney::dense {
namespace {

using at::Tensor;

// Fewer queries do not repay packing the keys.
int64_t least_queries(int64_t keys) { return std::clamp<int64_t>(keys / 16, 8, 32); }

// With more keys, they or their scores fall out of the cache.
constexpr int64_t kMostKeys = 1 << 13;
constexpr int64_t kMostKeyValues = 1 << 18;

template <class T>
Heads<T> heads_of(const Tensor& tensor, T* data) {
  return {data, tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

Heads<const float> heads_of(const Tensor& tensor) {
  return heads_of(tensor, tensor.const_data_ptr<float>());
}

bool fit(const Tensor& query, const Tensor& key, const Tensor& value, bool shared_keys) {
  for (const Tensor* tensor : {&query, &key, &value}) {
    if (!suits_kernels(*tensor) || tensor->dim() != 4 || tensor->stride(3) != 1) return false;
  }
  return key.sizes() == value.sizes() && key.size(0) == query.size(0) &&
         key.size(3) == query.size(3) &&
         (shared_keys ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1)) &&
         query.size(2) >= least_queries(key.size(2)) && key.size(2) <= kMostKeys &&
         key.size(2) * key.size(3) <= kMostKeyValues;
}

// What is added to scores of these sizes, or an undefined tensor.
Tensor additive(const Tensor& mask, at::IntArrayRef sizes) {
  const bool flags = mask.is_cpu() && mask.layout() == at::kStrided && !mask.is_nested() &&
                     mask.scalar_type() == at::kBool;
  if (!(flags || is_cpu_float32(mask)) || (mask.dim() != 2 && mask.dim() != 4) ||
      mask.size(-1) != sizes.back() || !at::is_expandable_to(mask.sizes(), sizes)) {
    return {};
  }
  Tensor distinct = mask;
  for (int64_t d = 0; d + 1 < mask.dim(); ++d) {
    if (mask.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
  }
  if (flags) distinct = at::where(distinct, 0.0, -INFINITY).to(at::kFloat);
  return (distinct.stride(-1) == 1 ? distinct : distinct.contiguous()).expand(sizes);
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const std::optional<Tensor>& mask, double dropout, bool causal,
                 std::optional<double> scale, bool shared_keys) {
  if (dropout == 0 && !(mask && causal) && fit(query, key, value, shared_keys)) {
    const int64_t sizes[] = {query.size(0), query.size(1), query.size(2), key.size(2)};
    const Tensor added = mask ? additive(*mask, sizes) : Tensor();
    Tensor output = at::empty_like(query);
    if (added.defined() == mask.has_value() && output.stride(3) == 1) {
      bool finite = false;
      run_kernel<Attend>(
          Attention{.batch = sizes[0],
                    .heads = sizes[1],
                    .queries = sizes[2],
                    .keys = sizes[3],
                    .head_size = query.size(3),
                    .heads_per_key = query.size(1) / key.size(1),
                    .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
                    .causal = causal,
                    .query = heads_of(query),
                    .key = heads_of(key),
                    .value = heads_of(value),
                    .mask = mask ? heads_of(added) : Heads<const float>{},
                    .output = heads_of(output, output.mutable_data_ptr<float>())},
          &finite);
      if (finite) return output;
    }
  }
  return at::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                          shared_keys);
}

TORCH_LIBRARY_FRAGMENT(jitney_runtime, m) {
  m.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
      "bool is_causal, float? scale, bool enable_gqa) -> Tensor",
      attention);
}

}  // namespace
}  // namespace jitney::dense
