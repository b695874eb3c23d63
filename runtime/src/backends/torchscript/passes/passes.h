// Rewrites of a method's graph, which must be inlined and in eval mode. Each gives how many places
// it changed.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>

#include "backends/torchscript/state.h"

namespace jitney::torchscript {

// Makes constants of the attributes that no call can change, and folds what follows from them.
// torch's own freezing takes a buffer that is written through a view for a constant.
int freeze(std::shared_ptr<torch::jit::Graph>& graph, const torch::jit::Module& module,
           const Attributes& written);

// The rest need a frozen graph.
int fold_batch_norms(torch::jit::Graph& graph);
int fuse_lltm_cells(torch::jit::Graph& graph);

// Packs the weights of float layers, and fuses the sums and activations after them and after
// quantized convolutions. Weights that several layers or methods share are packed once.
class Packer {
 public:
  void run(torch::jit::Graph& graph);

  int linear_layers = 0, convolutions = 0, quantized = 0, attentions = 0, fused = 0;

 private:
  struct Packed {
    at::Tensor source;  // Held so that its address is not used again.
    at::Tensor weights;
    std::optional<at::Tensor> transformed;
  };
  const Packed& packed(const at::Tensor& weight, int64_t groups, bool transform);
  void pack_linear(torch::jit::Node* node);
  void pack_convolution(torch::jit::Node* node);
  void fuse_quantized(torch::jit::Node* node);
  void replace(torch::jit::Node* layer, const char* op, std::vector<torch::jit::NamedValue> inputs);
  // One node of `op` takes the place of all three. The last two may be null.
  void merge(const char* op, at::ArrayRef<torch::jit::NamedValue> inputs, torch::jit::Node* layer,
             torch::jit::Node* sum, torch::jit::Node* activation);

  std::map<std::tuple<const void*, std::vector<int64_t>, std::vector<int64_t>, int64_t, bool>,
           Packed>
      packed_;
};

// Lets packed convolutions leave their results with the channels last, if no answer can tell. The
// method's results may then have any strides.
bool free_strides(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace jitney::torchscript
