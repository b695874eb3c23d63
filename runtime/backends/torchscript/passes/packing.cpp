#include "ops/torch/dense/packing.h"

#include <ATen/ops/zeros.h>

#include "runtime/backends/torchscript/folding.h"
#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

using Pair = std::vector<int64_t>;

// With fewer, most lanes of a vector would idle.
constexpr int64_t kLeastOutputs = 4;

struct Function {
  Activation kind = Activation::none;
  double low = 0, high = std::numeric_limits<double>::infinity();
};

Function function_of(Node* node) {
  if (node == nullptr) return {};
  const size_t count = node->inputs().size();
  const auto number = [&](size_t i) { return number_of(node->input(i)).value_or(NAN); };
  if (is(node, {"relu", "relu_"}) && count == 1) return {Activation::clamp};
  if (is(node, {"relu6", "relu6_"}) && count == 1) return {Activation::clamp, 0, 6};
  if (is(node, {"silu", "silu_"}) && count == 1) return {Activation::silu};
  if (is(node, {"hardswish", "hardswish_"}) && count == 1) return {Activation::hardswish};
  if (is(node, {"hardtanh", "hardtanh_"}) && count == 3 && number(1) <= number(2)) {
    return {Activation::clamp, number(1), number(2)};
  }
  if (is(node, {"leaky_relu", "leaky_relu_"}) && count == 2 && std::isfinite(number(1))) {
    return {Activation::leaky_relu, number(1)};
  }
  if (is(node, {"gelu", "gelu_"}) && count == 2) {
    const auto form = torch::jit::constant_as<std::string>(node->input(1));
    if (form == "none") return {Activation::gelu};
    if (form == "tanh") return {Activation::gelu_tanh};
  }
  return {};
}

// The node that adds a tensor to this layer's result, if the layer can move there.
Node* sum_after(Node* layer) {
  Node* sum = only_user(layer->output());
  if (sum == nullptr || !is(sum, {"add", "add_"}) || sum->inputs().size() != 3) return nullptr;
  const bool first = sum->input(0) == layer->output();
  const Value* other = sum->input(first ? 1 : 0);
  const bool fits = is_tensor(other) && !tensor_of(other).defined() &&
                    number_of(sum->input(2)) == 1 && (first || is(sum, {"add"}));
  return fits && follows_quietly(layer, sum) ? sum : nullptr;
}

// The arguments that stand for that node, which may be null.
void add_sum(const Node* layer, Node* sum, std::vector<torch::jit::NamedValue>& inputs) {
  auto form = ResidualForm::y_plus_r;
  if (sum == nullptr) {
    inputs.emplace_back(c10::IValue());
  } else {
    const bool first = sum->input(0) == layer->output();
    inputs.emplace_back(sum->input(first ? 1 : 0));
    if (!first) form = ResidualForm::r_plus_y;
    if (is(sum, {"add_"})) form = ResidualForm::y_in_place;
  }
  inputs.emplace_back(static_cast<int64_t>(form));
}

bool is_quantized_convolution(const Node* node) {
  if (node->kind().toQualString() != std::string_view("jitney::quantized_conv2d")) return false;
  const at::Tensor weight = tensor_of(node->input(1));
  return weight.defined() && weight.is_cpu();
}

bool is_attention(Node* node) {
  return is(node, {"scaled_dot_product_attention"}) && node->inputs().size() == 8 &&
         number_of(node->namedInput("dropout_p")) == 0;
}

// A convolution's argument for two directions. One direction counts as the second.
std::optional<Pair> pair_of(Value* value, int64_t directions, int64_t neutral) {
  const auto constant = torch::jit::toIValue(value);
  if (!constant || !constant->isIntList()) return std::nullopt;
  const Pair given = constant->toIntVector();
  if (given.size() != 1 && std::ssize(given) != directions) return std::nullopt;
  return Pair{directions == 1 ? neutral : given.front(), given.back()};
}

std::optional<Pair> padding_of(Node* node, int64_t directions, const at::Tensor& weight,
                               const Pair& dilation) {
  Value* given = node->namedInput("padding");
  if (given->type()->kind() != c10::TypeKind::StringType) return pair_of(given, directions, 0);
  const auto name = torch::jit::constant_as<std::string>(given);
  const Pair both{dilation[0] * (weight.size(2) - 1), dilation[1] * (weight.size(3) - 1)};
  if (name == "valid") return Pair{0, 0};
  if (name != "same" || both[0] % 2 != 0 || both[1] % 2 != 0) return std::nullopt;
  return Pair{both[0] / 2, both[1] / 2};
}

bool is_worth_packing(const at::Tensor& weight, int64_t groups) {
  if (!is_cpu_float32(weight) || weight.numel() == 0 || groups < 1 ||
      weight.size(0) % groups != 0) {
    return false;
  }
  if (groups > 1 && weight.numel() / weight.size(0) > kLongestPlainSum) return false;
  const bool depthwise = weight.size(0) == groups && weight.size(1) == 1;
  return weight.size(0) / (depthwise ? 1 : groups) >= kLeastOutputs;
}

// A scripted batch norm asks for the rank of a convolution's result, which would keep the layer
// from moving to the sum that follows. The input has the same rank.
void ask_the_input_for_its_rank(Node* convolution) {
  for (const torch::jit::Use use : torch::jit::use_list(convolution->output()->uses())) {
    if (!is(use.user, {"dim"})) continue;
    const Node* outer = use.user;  // It may be in the branch that raises.
    while (outer->owningBlock() != convolution->owningBlock()) {
      outer = outer->owningBlock()->owningNode();
    }
    if (!follows_quietly(convolution, outer) || may_write(outer)) continue;
    use.user->replaceInput(0, convolution->input(0));
    use.user->moveBefore(convolution);
  }
}

at::Tensor bias_for(const at::Tensor& weight, const at::Tensor& bias) {
  return bias.defined() ? bias.flatten().contiguous() : at::zeros({weight.size(0)}, at::kFloat);
}

}  // namespace

void Packer::run(Graph& graph, bool exact) {
  if (!dense::packing_pays()) return;
  if (!exact) {
    for (Node* node : nodes_where(graph, LinearLayer::of)) pack_linear(node);
    for (Node* node : nodes_where(graph, is_convolution)) pack_convolution(node);
    for (Node* node : nodes_where(graph, is_attention)) {
      rename(node, c10::Symbol::fromQualString("jitney_runtime::attention"));
      ++attentions;
    }
  }
  for (Node* node : nodes_where(graph, is_quantized_convolution)) fuse_quantized(node);
  for (Node* node : nodes_where(graph, [](Node* any) { return is(any, {"max_pool2d"}); })) {
    if (convolutions + quantized == 0) break;
    rename(node, c10::Symbol::fromQualString("jitney_runtime::max_pool2d"));
  }
  remove_dead_nodes(*graph.block());
}

std::vector<PackedWeight> Packer::weights() const {
  std::vector<PackedWeight> all;
  all.reserve(packed_.size());
  for (const auto& [key, entry] : packed_) all.push_back(entry.weight);
  return all;
}

const Packer::Packed& Packer::packed(const at::Tensor& weight, int64_t groups, bool transform) {
  Packed& entry = packed_[{weight.const_data_ptr(), weight.sizes().vec(), weight.strides().vec(),
                           groups, transform}];
  if (!entry.weight.original.defined()) {
    entry = {{weight, dense::pack(weight, groups), groups},
             transform ? dense::transform(weight) : std::nullopt};
  }
  return entry;
}

void Packer::pack_linear(Node* node) {
  const auto layer = LinearLayer::of(node);
  // A bias of two dimensions would add one to the result for a single vector.
  if (!layer || !is_worth_packing(layer->weight, 1) ||
      (layer->bias.defined() && layer->bias.dim() == 2 && !is(node, {"addmm"}))) {
    return;
  }
  replace(node, "jitney_runtime::linear",
          {layer->input, packed(layer->weight, 1, false).weight.packed,
           bias_for(layer->weight, layer->bias)});
  ++linear_layers;
}

void Packer::pack_convolution(Node* node) {
  const at::Tensor given = tensor_of(node->input(1));
  const at::Tensor bias = tensor_of(node->input(2));
  const int64_t directions = given.dim() - 2;
  const auto groups = torch::jit::constant_as<int64_t>(node->namedInput("groups")).value_or(0);
  if (directions < 1 || directions > 2 || !is_worth_packing(given, groups) ||
      is(node, {directions == 1 ? "conv2d" : "conv1d"}) ||
      (bias.defined() && !(is_cpu_float32(bias) && bias.sizes() == given.sizes().slice(0, 1)))) {
    return;
  }
  const at::Tensor weight = directions == 1 ? given.unsqueeze(2) : given;
  const auto stride = pair_of(node->namedInput("stride"), directions, 1);
  const auto dilation = pair_of(node->namedInput("dilation"), directions, 1);
  if (!stride || !dilation) return;
  const auto padding = padding_of(node, directions, weight, *dilation);
  if (!padding) return;
  const Packed& entry =
      packed(weight, groups, groups == 1 && *stride == Pair{1, 1} && *dilation == Pair{1, 1});
  ask_the_input_for_its_rank(node);
  const bool channels_last = given.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  replace(
      node, kPackedConvolution,
      {node->input(0), entry.weight.packed, c10::IValue(entry.transformed), bias_for(weight, bias),
       given.sizes().slice(2).vec(), *stride, *padding, *dilation, groups, channels_last});
  ++convolutions;
}

void Packer::fuse_quantized(Node* node) {
  const size_t at = node->schema().argumentIndexWithName("activation").value_or(0);
  const bool bare = torch::jit::constant_as<std::string>(node->input(at)) == "none";
  Node* sum = bare ? sum_after(node) : nullptr;
  Node* reader = bare ? only_reader((sum != nullptr ? sum : node)->output()) : nullptr;
  // Only what gives torch's very bits: the next layer's rounding would magnify a difference.
  const Function function = function_of(reader);
  const bool clamps = function.kind == Activation::clamp && function.low == 0 &&
                      (function.high == 6 || std::isinf(function.high));
  std::vector<torch::jit::NamedValue> inputs(node->inputs().begin(), node->inputs().end());
  if (clamps) inputs[at] = c10::IValue(function.high == 6 ? "relu6" : "relu");
  inputs.emplace_back(false);
  add_sum(node, sum, inputs);
  merge(kFusedQuantized, inputs, node, sum, clamps ? reader : nullptr);
  ++quantized;
}

void Packer::replace(Node* layer, const char* op, std::vector<torch::jit::NamedValue> inputs) {
  Node* sum = sum_after(layer);
  add_sum(layer, sum, inputs);
  Node* reader = only_reader((sum != nullptr ? sum : layer)->output());
  const Function function = function_of(reader);
  inputs.insert(inputs.end(), {static_cast<int64_t>(function.kind), function.low, function.high});
  merge(op, inputs, layer, sum, function.kind == Activation::none ? nullptr : reader);
}

void Packer::merge(const char* op, at::ArrayRef<torch::jit::NamedValue> inputs, Node* layer,
                   Node* sum, Node* activation) {
  const torch::jit::WithInsertPoint before(sum != nullptr ? sum : layer);
  Value* result = layer->owningGraph()->insert(c10::Symbol::fromQualString(op), inputs, {},
                                               layer->sourceRange());
  for (Node* node : {activation, sum, layer}) {
    if (node == nullptr) continue;
    fused += node == layer ? 0 : 1;
    node->output()->replaceAllUsesWith(result);
    node->destroy();
  }
}

}  // namespace jitney::torchscript
