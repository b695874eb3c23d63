// Keeps the original graphs able to run, without keeping packed weights twice.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <vector>

namespace jitney::torchscript {

// A weight and its packed form, which holds the same numbers in another order.
struct PackedWeight {
  at::Tensor original, packed;
  int64_t groups;
};

// Frees the memory of original weights, and fills it again from the packed ones on demand. The
// tensors stay where they are, in the module and in its graphs, but have no data meanwhile.
class OriginalWeights {
 public:
  // Each original must fill its storage, and be read by nothing but the original graphs.
  explicit OriginalWeights(std::vector<PackedWeight> weights);

  // An original graph may run only while a Lease lives.
  class Lease {
   public:
    explicit Lease(OriginalWeights& weights);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Leaves the weights in memory for good, as they will be needed again.
    void keep() const;

   private:
    OriginalWeights& weights_;
  };

 private:
  void release();
  void restore();

  std::vector<PackedWeight> weights_;
  std::mutex mutex_;
  int leases_ = 0;
  bool resident_ = true;  // They are freed when the first lease ends.
  bool kept_ = false;
};

}  // namespace jitney::torchscript
