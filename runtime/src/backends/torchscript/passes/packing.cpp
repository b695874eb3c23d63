#include "dense/packing.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include "backends/torchscript/graphs.h"
#include "backends/torchscript/passes/nodes.h"
#include "backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

using dense::Activation;
using Pair = std::vector<int64_t>;

constexpr const char* kConvolution = "jitney_runtime::convolution";
// With fewer, most lanes of a vector would idle.
constexpr int64_t kLeastOutputs = 4;

// Not a transposed one. Its weight is input 1 and its bias input 2, and both are constant.
bool is_convolution(Node* node) {
  const bool general = is(node, {"_convolution", "convolution"});
  return (general || is(node, {"conv1d", "conv2d"})) && tensor_of(node->input(1)).defined() &&
         (node->input(2)->mustBeNone() || tensor_of(node->input(2)).defined()) &&
         (!general || number_of(node->namedInput("transposed")) == 0);
}

template <class F>
std::vector<Node*> nodes_where(Graph& graph, const F& test) {
  std::vector<Node*> nodes = nodes_of(graph, /*subgraphs=*/false);
  std::erase_if(nodes, [&](Node* node) { return !test(node); });
  return nodes;
}

// The one node that reads the elements of `value`, as its first input and in the same block.
Node* only_reader(Value* value) {
  Node* reader = nullptr;
  for (const torch::jit::Use& use : value->uses()) {
    if (is(use.user, {"dim", "size"})) continue;
    if (reader != nullptr || use.offset != 0) return nullptr;
    reader = use.user;
  }
  return reader != nullptr && reader->owningBlock() == value->node()->owningBlock() ? reader
                                                                                    : nullptr;
}

bool fold_batch_norm(Node* layer) {
  Node* norm = only_reader(layer->output());
  const at::Tensor weight = tensor_of(layer->input(1));
  // After a Conv1d, a norm would take the steps of an input without a batch for its channels.
  if (norm == nullptr || !is(norm, {"batch_norm"}) || weight.dim() != 4 ||
      weight.scalar_type() != at::kFloat || number_of(norm->namedInput("training")) != 0) {
    return false;
  }
  const auto per_channel = [&](Value* value, std::optional<double> absent) {
    const at::Tensor zeros = at::zeros({weight.size(0)}, weight.options().dtype(at::kDouble));
    if (value->mustBeNone() && absent) return zeros.add(*absent);
    const at::Tensor given = tensor_of(value);
    const bool fits = given.defined() && given.sizes() == zeros.sizes();
    return fits ? given.to(at::kDouble) : at::Tensor();
  };
  const at::Tensor bias = per_channel(layer->input(2), 0);
  const at::Tensor gain = per_channel(norm->input(1), 1);
  const at::Tensor shift = per_channel(norm->input(2), 0);
  const at::Tensor mean = per_channel(norm->input(3), std::nullopt);
  const at::Tensor variance = per_channel(norm->input(4), std::nullopt);
  const auto epsilon = number_of(norm->namedInput("eps"));
  if (!epsilon ||
      !std::ranges::all_of(std::array{bias, gain, shift, mean, variance}, &at::Tensor::defined)) {
    return false;
  }
  const at::Tensor scale = gain.div(variance.add(*epsilon).sqrt());
  // An infinite weight would make NaN of a zero, where the original scales the finished sum.
  if (!scale.to(at::kFloat).isfinite().all().item<bool>()) return false;
  const torch::jit::WithInsertPoint before(layer);
  Graph& graph = *layer->owningGraph();
  layer->replaceInput(1,
                      graph.insertConstant(weight.mul(scale.to(at::kFloat).view({-1, 1, 1, 1}))));
  layer->replaceInput(2, graph.insertConstant(bias.sub(mean).mul(scale).add(shift).to(at::kFloat)));
  norm->output()->replaceAllUsesWith(layer->output());
  norm->destroy();
  return true;
}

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

// A convolution's argument for two directions. One direction counts as the second.
std::optional<Pair> pair_of(Value* value, int64_t directions, int64_t neutral) {
  const auto constant = torch::jit::toIValue(value);
  if (!constant || !constant->isIntList()) return std::nullopt;
  const Pair given = constant->toIntVector();
  if (given.size() != 1 && std::ssize(given) != directions) return std::nullopt;
  return Pair{directions == 1 ? neutral : given.front(), given.back()};
}

std::optional<Pair> padding_of(Node* node, const at::Tensor& weight, const Pair& dilation) {
  Value* given = node->namedInput("padding");
  if (given->type()->kind() != c10::TypeKind::StringType) {
    return pair_of(given, node->input(1)->node()->t(c10::attr::value).dim() - 2, 0);
  }
  const auto name = torch::jit::constant_as<std::string>(given);
  const Pair both{dilation[0] * (weight.size(2) - 1), dilation[1] * (weight.size(3) - 1)};
  if (name == "valid") return Pair{0, 0};
  if (name != "same" || both[0] % 2 != 0 || both[1] % 2 != 0) return std::nullopt;
  return Pair{both[0] / 2, both[1] / 2};
}

bool is_worth_packing(const at::Tensor& weight) {
  return dense::is_plain(weight) && weight.numel() > 0 && weight.size(0) >= kLeastOutputs;
}

at::Tensor bias_for(const at::Tensor& weight, const at::Tensor& bias) {
  return bias.defined() ? bias.flatten().contiguous() : at::zeros({weight.size(0)}, at::kFloat);
}

}  // namespace

int fold_batch_norms(Graph& graph) {
  return static_cast<int>(
      std::ranges::count_if(nodes_where(graph, is_convolution), fold_batch_norm));
}

void Packer::run(Graph& graph) {
  if (!dense::packing_pays()) return;
  for (Node* node : nodes_where(graph, LinearLayer::of)) pack_linear(node);
  for (Node* node : nodes_where(graph, is_convolution)) pack_convolution(node);
  for (Node* node : nodes_where(graph, [](Node* any) { return is(any, {"max_pool2d"}); })) {
    if (convolutions == 0) break;
    node->replaceWithNewSymbol(c10::Symbol::fromQualString("jitney_runtime::max_pool2d"));
    node->destroy();
  }
  torch::jit::EliminateDeadCode(graph.block());
}

const Packer::Packed& Packer::packed(const at::Tensor& weight, bool transform) {
  Packed& entry =
      packed_[{weight.const_data_ptr(), weight.sizes().vec(), weight.strides().vec(), transform}];
  if (!entry.source.defined()) {
    entry = {weight, dense::pack(weight), transform ? dense::transform(weight) : std::nullopt};
  }
  return entry;
}

void Packer::pack_linear(Node* node) {
  const auto layer = LinearLayer::of(node);
  // A bias of two dimensions would add one to the result for a single vector.
  if (!layer || !is_worth_packing(layer->weight) ||
      (layer->bias.defined() && layer->bias.dim() == 2 && !is(node, {"addmm"}))) {
    return;
  }
  replace(
      node, "jitney_runtime::linear",
      {layer->input, packed(layer->weight, false).weights, bias_for(layer->weight, layer->bias)});
  ++linear_layers;
}

void Packer::pack_convolution(Node* node) {
  const at::Tensor given = tensor_of(node->input(1));
  const at::Tensor bias = tensor_of(node->input(2));
  const int64_t directions = given.dim() - 2;
  if (directions < 1 || directions > 2 || !is_worth_packing(given) ||
      is(node, {directions == 1 ? "conv2d" : "conv1d"}) ||
      number_of(node->namedInput("groups")) != 1 ||
      (bias.defined() && !(dense::is_plain(bias) && bias.sizes() == given.sizes().slice(0, 1)))) {
    return;
  }
  const at::Tensor weight = directions == 1 ? given.unsqueeze(2) : given;
  const auto stride = pair_of(node->namedInput("stride"), directions, 1);
  const auto dilation = pair_of(node->namedInput("dilation"), directions, 1);
  if (!stride || !dilation) return;
  const auto padding = padding_of(node, weight, *dilation);
  if (!padding) return;
  const Packed& entry = packed(weight, *stride == Pair{1, 1} && *dilation == Pair{1, 1});
  const bool channels_last = given.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  replace(node, kConvolution,
          {node->input(0), entry.weights, c10::IValue(entry.transformed), bias_for(weight, bias),
           given.sizes().slice(2).vec(), *stride, *padding, *dilation, channels_last});
  ++convolutions;
}

void Packer::replace(Node* layer, const char* op, std::vector<torch::jit::NamedValue> inputs) {
  Node* sum = sum_after(layer);
  Node* last = sum != nullptr ? sum : layer;
  auto form = dense::Sum::y_plus_r;
  if (sum == nullptr) {
    inputs.emplace_back(c10::IValue());
  } else {
    const bool first = sum->input(0) == layer->output();
    inputs.emplace_back(sum->input(first ? 1 : 0));
    if (!first) form = dense::Sum::r_plus_y;
    if (is(sum, {"add_"})) form = dense::Sum::y_in_place;
  }
  Node* reader = only_reader(last->output());
  const Function function = function_of(reader);
  inputs.insert(inputs.end(), {static_cast<int64_t>(form), static_cast<int64_t>(function.kind),
                               function.low, function.high});

  const torch::jit::WithInsertPoint before(last);
  Value* result = layer->owningGraph()->insert(c10::Symbol::fromQualString(op), inputs, {},
                                               layer->sourceRange());
  for (Node* node : {function.kind == Activation::none ? nullptr : reader, sum, layer}) {
    if (node == nullptr) continue;
    fused += node == layer ? 0 : 1;
    node->output()->replaceAllUsesWith(result);
    node->destroy();
  }
}

bool free_strides(const std::shared_ptr<Graph>& graph) {
  const auto symbol = c10::Symbol::fromQualString(kConvolution);
  const auto layers = nodes_where(*graph, [&](Node* node) { return node->kind() == symbol; });
  if (layers.empty()) return false;
  const torch::jit::AliasDb aliases(graph);
  for (Node* node : nodes_of(*graph)) {
    // Random numbers are drawn in the order of memory.
    const bool sees_strides =
        is_foreign(node) || calls_out(node) || node->isNondeterministic() ||
        is(node, {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride",
                  "is_contiguous", "storage_offset", "view_as_complex", "_unsafe_view", "view_copy",
                  "resize_", "resize_as_", "set_"}) ||
        (is(node, {"view"}) && node->input(1)->type()->kind() != c10::TypeKind::ListType);
    const bool may_copy =
        is(node, {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"});
    if (sees_strides && !is(node, {"scaled_dot_product_attention", "lstm", "gru"})) return false;
    if (may_copy && aliases.hasWriters(node->output())) return false;
  }
  for (Node* node : nodes_where(*graph, [](Node* any) { return is(any, {"view", "view_as"}); })) {
    node->replaceWithNewSymbol(is(node, {"view"}) ? c10::aten::reshape : c10::aten::reshape_as);
    node->destroy();
  }
  for (Node* layer : layers) {
    const torch::jit::WithInsertPoint before(layer);
    layer->replaceInput(layer->schema().argumentIndexWithName("any_strides").value_or(0),
                        graph->insertConstant(true));
  }
  return true;
}

}  // namespace jitney::torchscript
