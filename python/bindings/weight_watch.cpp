// Tells the torch.compile backend when the weights that it has compiled in are no longer current.
//
// torch's version counters miss writes through `.data`. But a storage calls a hook before it hands
// out writable memory, and only then are the weights read again, to see whether they differ.
#include "python/bindings/weight_watch.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/util/hash.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>

namespace jitney::python {
namespace {

using Weights = std::vector<at::Tensor>;

std::atomic<uint64_t> possible_writes{0};

size_t hash_bytes(size_t seed, const at::Tensor& x, size_t offset, size_t count) {
  const char* data = static_cast<const char*>(x.storage().data());
  return c10::hash_combine(seed, std::hash<std::string_view>()({data + offset, count}));
}

// NumPy or another process may write to shared memory unseen, so some of that is always read.
size_t hash_places(const Weights& weights) {
  constexpr size_t kSamples = 8, kSampleBytes = 8;
  size_t hash = 0;
  for (const at::Tensor& x : weights) {
    hash = c10::get_hash(hash, reinterpret_cast<uintptr_t>(x.const_data_ptr()));
    if (x.storage().resizable() && x.storage().allocator() == c10::GetCPUAllocator() &&
        x.storage().data_ptr().get_context() == x.storage().data()) {
      continue;
    }
    const size_t bytes = x.is_non_overlapping_and_dense() ? x.nbytes() : 0;
    const size_t count = std::min(bytes, kSampleBytes);
    for (size_t i = 0; i < kSamples && count > 0; ++i) {
      const size_t start = x.storage_offset() * x.itemsize();
      hash = hash_bytes(hash, x, start + (bytes - count) * i / (kSamples - 1), count);
    }
  }
  return hash;
}

class WeightWatch {
 public:
  explicit WeightWatch(const Weights& weights) { read(weights); }

  // Since the last call, or since it was made.
  bool has_changed(const Weights& weights) {
    if (writes_ == possible_writes && places_ == hash_places(weights)) return false;
    const size_t before = contents_;
    read(weights);
    return contents_ != before;
  }

  [[nodiscard]] bool has_expired() const {
    return std::ranges::any_of(storages_, [](const auto& storage) { return storage.expired(); });
  }

 private:
  void read(const Weights& weights) {
    storages_.clear();
    contents_ = 0;
    for (const at::Tensor& x : weights) {
      c10::StorageImpl& storage = *x.storage().unsafeGetStorageImpl();
      // Copying on write has a hook of its own, which this call ends.
      if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) storage.mutable_data();
      if (!storage.has_materializer()) {
        storage.set_materializer([](c10::StorageImpl*) { ++possible_writes; });
      }
      storages_.push_back(x.storage().getWeakStorageImpl());
      if (x.numel() == 0) continue;
      const size_t start = x.storage_offset() * x.itemsize();
      const size_t bytes = at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize());
      contents_ = hash_bytes(contents_, x, start, bytes);
    }
    writes_ = possible_writes;
    places_ = hash_places(weights);
  }

  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  uint64_t writes_ = 0;
  size_t places_ = 0, contents_ = 0;
};

}  // namespace

void bind_weight_watch(pybind11::module_& m) {
  pybind11::class_<WeightWatch>(m, "WeightWatch")
      .def(pybind11::init<const Weights&>())
      .def("has_changed", &WeightWatch::has_changed)
      .def("has_expired", &WeightWatch::has_expired);
}

}  // namespace jitney::python
