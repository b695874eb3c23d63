// The segments that start at one instruction, each for other sizes.
#pragma once

#include "runtime/backends/torchscript/importer/segment.h"

namespace jitney::torchscript {

// Bounded: the segment that was used least recently makes room. Any thread may call.
class SegmentCache {
 public:
  // The segment that suits the frame, or null. Leaves what it reads in `inputs`.
  std::shared_ptr<const Segment> find(const ImportedMethod& method, const Frame& frame,
                                      SegmentInputs& inputs);
  void insert(std::shared_ptr<const Segment> segment);

 private:
  ForkSafeMutex mutex_;
  std::vector<std::shared_ptr<const Segment>> segments_;  // The most recent first.
};

}  // namespace jitney::torchscript
