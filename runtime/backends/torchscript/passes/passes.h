// Rewrites of a method's graph, which must be inlined and in eval mode. Each gives how many places
// it changed.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>

#include "runtime/backends/torchscript/effects.h"
#include "runtime/backends/torchscript/originals.h"

namespace jitney::torchscript {

// Makes constants of the attributes that no call can change. torch's own freezing takes a buffer
// that is written through a view for a constant. With `objects`, instances of classes become
// constants too.
int inline_attributes(torch::jit::Graph& graph, const torch::jit::Module& module,
                      const Attributes& state, bool objects = false);

// The rest need those constants to be folded (folding.h).
void remove_idle_dropout(torch::jit::Graph& graph);
int fold_batch_norms(torch::jit::Graph& graph);
int fuse_lltm_cells(torch::jit::Graph& graph);

// Packs the weights of float layers, and fuses the sums and activations after them and after
// quantized convolutions. Weights that several layers or methods share are packed once.
class Packer {
 public:
  // With `exact`, float layers stay torch's.
  void run(torch::jit::Graph& graph, bool exact);

  [[nodiscard]] std::vector<PackedWeight> weights() const;

  int linear_layers = 0, convolutions = 0, quantized = 0, attentions = 0, fused = 0;

 private:
  struct Packed {
    PackedWeight weight;  // Holds the original, so that its address is not used again.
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
// method's results may then have any strides. With `exact`, not even a last bit may tell.
bool free_strides(torch::jit::Graph& graph, const Effects& effects, bool exact);

}  // namespace jitney::torchscript
