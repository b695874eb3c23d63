#include "runtime/model/rows.h"

#include <algorithm>

#include "runtime/common/flat_names.h"
#include "runtime/common/values.h"

namespace jitney {

bool splits_into(const c10::IValue& result, int64_t rows) {
  return std::ranges::all_of(flatten_result(result), [&](const NamedValue& output) {
    if (!output.value.isTensor()) return false;
    const at::Tensor& tensor = output.value.toTensor();
    return tensor.layout() == at::kStrided && tensor.dim() > 0 && tensor.size(0) == rows;
  });
}

c10::IValue take_rows(const c10::IValue& result, int64_t first, int64_t count) {
  // Skips autograd's view tracking, which no gradient needs and which is most of a view's cost.
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  return map_tensors(result, [&](const at::Tensor& x) { return x.slice(0, first, first + count); });
}

}  // namespace jitney
