#include "runtime/backends/torchscript/importer/segment_cache.h"

namespace jitney::torchscript {

std::shared_ptr<const Segment> SegmentCache::find(const ImportedMethod& method, const Frame& frame,
                                                  SegmentInputs& inputs) {
  const std::scoped_lock lock(mutex_);
  for (auto at = segments_.begin(); at != segments_.end(); ++at) {
    if (at == segments_.begin() || at[0]->reads() != at[-1]->reads()) {
      inputs = {method, (*at)->reads(), frame};
    }
    if (!(*at)->suits(inputs)) continue;
    std::rotate(segments_.begin(), at, at + 1);
    return segments_.front();
  }
  return nullptr;
}

void SegmentCache::insert(std::shared_ptr<const Segment> segment) {
  // Text brings a hundred lengths, each at several batch sizes. A plan of MiniLM takes 0.1 MB.
  constexpr size_t kMaxSegments = 256;
  constexpr int64_t kMaxConstantBytes = 32 << 20;
  const std::scoped_lock lock(mutex_);
  int64_t bytes = segment->constant_bytes();
  size_t kept = 0;
  for (; kept < std::min(segments_.size(), kMaxSegments - 1); ++kept) {
    bytes += segments_[kept]->constant_bytes();
    if (bytes > kMaxConstantBytes) break;
  }
  segments_.resize(kept);
  segments_.insert(segments_.begin(), std::move(segment));
}

}  // namespace jitney::torchscript
