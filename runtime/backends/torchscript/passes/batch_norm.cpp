#include <ATen/ops/zeros.h>

#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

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

}  // namespace

int fold_batch_norms(Graph& graph) {
  return static_cast<int>(
      std::ranges::count_if(nodes_where(graph, is_convolution), fold_batch_norm));
}

}  // namespace jitney::torchscript
