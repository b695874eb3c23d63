#include "runtime/backends/torchscript/originals.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include "ops/torch/dense/packing.h"

namespace jitney::torchscript {

OriginalWeights::OriginalWeights(std::vector<PackedWeight> weights)
    : weights_(std::move(weights)) {}

OriginalWeights::Lease::Lease(OriginalWeights& weights) : weights_(weights) {
  const std::scoped_lock lock(weights_.mutex_);
  if (!weights_.resident_) weights_.restore();
  ++weights_.leases_;
}

OriginalWeights::Lease::~Lease() {
  const std::scoped_lock lock(weights_.mutex_);
  if (--weights_.leases_ == 0 && !weights_.kept_) weights_.release();
}

void OriginalWeights::Lease::keep() const {
  const std::scoped_lock lock(weights_.mutex_);
  weights_.kept_ = true;
}

void OriginalWeights::release() {
  for (const PackedWeight& weight : weights_) {
    weight.original.storage().set_data_ptr_noswap(at::DataPtr(nullptr, at::kCPU));
  }
  resident_ = false;
}

void OriginalWeights::restore() {
  const c10::AutoGradMode no_grad(false);
  for (const auto& [original, packed, groups] : weights_) {
    const c10::Storage& storage = original.storage();
    storage.set_data_ptr_noswap(c10::GetCPUAllocator()->allocate(storage.nbytes()));
    original.copy_(dense::unpack(packed, original.sizes(), groups));
  }
  resident_ = true;
}

}  // namespace jitney::torchscript
