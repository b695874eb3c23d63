#include "runtime/engine/passes/passes.h"

namespace jitney::engine {
namespace {

// The zero padding of a convolution's spatial axes that produces its input, if there is one.
Node* padding_before(Node& node) {
  const auto* convolution = node.as<op::Convolution>();
  if (convolution == nullptr || convolution->transposed) return nullptr;
  Node* padded = node.inputs[0];
  const auto* pad = padded->as<op::Pad>();
  const bool fits = pad != nullptr && padded->uses == 1 && pad->value == 0 &&
                    padded->sizes.first(2) == padded->inputs[0]->sizes.first(2);
  return fits ? padded : nullptr;
}

}  // namespace

void fold_padding(Graph& /*graph*/, Node& node) {
  Node* padded = padding_before(node);
  if (padded == nullptr) return;
  Node* image = padded->inputs[0];
  for (int i = 1; i <= node.rank() - 2; ++i) {
    WindowAxis& axis = node.as<op::Convolution>()->axes[3 - i];
    const int64_t before = padded->as<op::Pad>()->before[-i];
    const int64_t after = padded->sizes[-i] - image->sizes[-i] - before;
    axis.size = image->sizes[-i];
    axis.padding += before;
    axis.extra_end_padding += after - before;
  }
  node.inputs[0] = image;
}

}  // namespace jitney::engine
