#include "runtime/backends/torchscript/passes/layout_readers.h"

#include <ranges>

#include "runtime/backends/torchscript/passes/nodes.h"

namespace jitney::torchscript {
namespace {

// Without the underscore of an in-place operator.
std::string_view name_of(const Node* node) {
  const std::string_view name = node->kind().toUnqualString();
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

// Neither the values nor the layout of its result depend on the layout of its first input.
bool ends_layout(const Node* node, bool exact) {
  const std::string_view name = node->kind().toQualString();
  if (is_packed_convolution(node) || name == "jitney::quantized_linear") return true;
  if (is(node, {"size", "dim", "numel", "len"})) return true;
  return !exact && (name == "jitney_runtime::linear" ||
                    is(node, {"linear", "layer_norm", "softmax", "log_softmax"}));
}

// Its values do not depend on its inputs' layout, though its result may take that layout on.
bool ignores_layout(Node* node, bool exact) {
  static const std::set<std::string_view> kExact{
      // Views, copies and containers.
      "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "permute", "transpose",
      "t", "movedim", "squeeze", "unsqueeze", "expand", "expand_as", "slice", "select", "narrow",
      "chunk", "split", "split_with_sizes", "unbind", "contiguous", "clone", "copy", "detach", "to",
      "type_as", "cat", "stack", "pad", "constant_pad_nd", "flip", "roll", "repeat", "index",
      "index_select", "gather", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "append",
      "extend", "insert", "_set_item", "__getitem__", "zeros_like", "ones_like",
      // One rounding at most.
      "add", "sub", "mul", "div", "neg", "abs", "relu", "relu6", "hardtanh", "clamp", "leaky_relu",
      "prelu", "where", "masked_fill", "max", "min", "amax", "amin", "argmax", "argmin",
      "max_pool1d", "max_pool2d", "adaptive_max_pool2d", "upsample_nearest1d",
      "upsample_nearest2d"};
  static const std::set<std::string_view> kAsAccurate{"sum",
                                                      "mean",
                                                      "avg_pool1d",
                                                      "avg_pool2d",
                                                      "adaptive_avg_pool1d",
                                                      "adaptive_avg_pool2d",
                                                      "upsample_linear1d",
                                                      "upsample_bilinear2d",
                                                      "upsample_bicubic2d",
                                                      "__interpolate",
                                                      "hardswish",
                                                      "hardsigmoid",
                                                      "silu",
                                                      "mish",
                                                      "gelu",
                                                      "elu",
                                                      "selu",
                                                      "glu",
                                                      "softplus",
                                                      "matmul",
                                                      "bmm",
                                                      "conv1d",
                                                      "conv2d",
                                                      "conv_transpose1d",
                                                      "conv_transpose2d",
                                                      "convolution",
                                                      "_convolution",
                                                      "attention",
                                                      "scaled_dot_product_attention"};
  if (node->kind().is_prim() || kExact.contains(name_of(node))) return true;
  if (exact) return false;
  if (is(node, {"batch_norm"})) return number_of(node->namedInput("training")) == 0;
  const torch::jit::Operator* op = node->maybeOperator();
  return kAsAccurate.contains(name_of(node)) ||
         (op != nullptr && std::ranges::count(op->getTags(), at::Tag::pointwise) > 0);
}

class Sensitive {
 public:
  explicit Sensitive(bool exact) : exact_(exact) {}

  void visit(Node* node) {
    // What is put into a list counts as the list.
    const bool to_list = !node->inputs().empty() && !is_tensor(node->input(0)) && may_write(node);
    bool wanted = any_of(node->outputs()) || (to_list && values.contains(node->input(0)));
    for (torch::jit::Block* block : node->blocks()) wanted |= any_of(block->inputs());
    if (ends_layout(node, exact_)) {
      // A linear layer's result may take its residual's layout. A convolution's is set afterwards.
      if (wanted && !is_packed_convolution(node)) mark(node->inputs().slice(1));
    } else if (wanted || !ignores_layout(node, exact_)) {
      mark(node->inputs());
      for (torch::jit::Block* block : node->blocks()) mark(block->outputs());
    }
  }

  std::unordered_set<const Value*> values;

 private:
  [[nodiscard]] bool any_of(at::ArrayRef<Value*> some) const {
    return std::ranges::any_of(some, [&](const Value* value) { return values.contains(value); });
  }

  void mark(at::ArrayRef<Value*> some) {
    for (const Value* value : some) {
      if (holds_tensors(value->type())) values.insert(value);
    }
  }

  bool exact_;
};

}  // namespace

std::unordered_set<const Value*> find_layout_sensitive(Graph& graph, bool exact) {
  const std::vector<Node*> nodes = nodes_of(graph, /*subgraphs=*/false);
  Sensitive sensitive(exact);
  for (size_t before = SIZE_MAX; before != sensitive.values.size();) {
    before = sensitive.values.size();
    for (Node* node : std::views::reverse(nodes)) sensitive.visit(node);
  }
  return std::move(sensitive.values);
}

}  // namespace jitney::torchscript
