// Keeps a model's weights in memory once. After the engine has packed a weight, the original's
// memory is freed, and filled again from the packed form if torch needs it. The tensor itself stays
// where it is, in the module and in the graphs.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>

#include "runtime/common/fork_safe_mutex.h"
#include "runtime/engine/graph/constant.h"

namespace jitney::torchscript {

// A tensor as the engine sees it.
class TensorConstant : public engine::Constant {
 public:
  // Whether the engine can describe it: an ordinary strided tensor in the CPU's memory.
  static bool accepts(const at::Tensor& tensor);

  explicit TensorConstant(at::Tensor tensor);

  [[nodiscard]] const void* pin() const override { return tensor_.const_data_ptr(); }
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  // Whether it belongs to the model, and was not computed for one segment.
  [[nodiscard]] virtual bool is_weight() const { return false; }

 private:
  at::Tensor tensor_;
};

// Any thread may call, once the model has been imported.
class Weights {
 public:
  // The same object for every tensor with the same memory, sizes and strides.
  engine::ConstantPtr constant(const at::Tensor& tensor);

  // Keeps the memory of the tensors in this value filled from now on.
  void pin(const c10::IValue& value) { fill(value, /*pins=*/true); }

  // Fills it until the last lease ends.
  void fill(const c10::IValue& value) { fill(value, /*pins=*/false); }

  // While one lives, nothing is freed.
  class Lease {
   public:
    enum class Fill : uint8_t { all, on_demand };

    Lease(Weights& weights, Fill fill);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Keeps everything filled from now on, as the original graphs will run again.
    void keep() const;

   private:
    Weights& weights_;
  };

  // Held while a segment is compiled, which may pack weights.
  ForkSafeMutex compilation;

 private:
  class Weight;
  struct Memory {
    std::vector<std::shared_ptr<Weight>> views;
    bool is_pinned = false;
    // While it is freed: the view that covers it, and that view's packed form.
    const Weight* cover = nullptr;
    std::shared_ptr<const engine::PackedWeights> packed;
  };

  void fill(const c10::IValue& value, bool pins);
  void fill(Memory& memory, bool pins);
  static void refill(Memory& memory);
  static bool free_if_packed(Memory& memory);

  ForkSafeMutex mutex_;  // Guards what follows.
  std::map<const void*, Memory> memories_;
  int leases_ = 0;
  bool keeps_all_ = false;
};

}  // namespace jitney::torchscript
