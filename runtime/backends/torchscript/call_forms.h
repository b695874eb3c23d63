// Remembers on which forms of call a method's rewrites were checked, and how that came out.
#pragma once

#include <ATen/core/ivalue.h>

#include <array>
#include <atomic>

namespace jitney::torchscript {

// A hash of what selects the code that a call runs: each tensor's dtype and rank, whether it is
// empty or contiguous, each flag, and which arguments are None. Sizes and values do not count.
uint64_t form_of(at::ArrayRef<c10::IValue> arguments);

// Any thread may read while one thread writes.
class CallForms {
 public:
  // Whether the rewrites passed on this form. Nothing if they are still to be checked. The table
  // is small, and once it is full, new forms count as failed.
  [[nodiscard]] std::optional<bool> passed(uint64_t form) const;
  void record(uint64_t form, bool passed);

 private:
  struct Entry {
    uint64_t form;
    bool passed;
  };
  std::array<Entry, 64> entries_{};
  std::atomic<size_t> count_ = 0;
};

}  // namespace jitney::torchscript
