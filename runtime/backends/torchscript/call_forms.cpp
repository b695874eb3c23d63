#include "runtime/backends/torchscript/call_forms.h"

#include <c10/util/hash.h>

#include <algorithm>

namespace jitney::torchscript {
namespace {

uint64_t mixed(uint64_t form, uint64_t part) { return c10::twang_mix64(form + 1) ^ part; }

uint64_t form_of_value(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& x = value.toTensor();
    const bool strided = x.layout() == at::kStrided && !x.is_nested();
    const uint64_t state = !strided ? 0 : x.numel() == 0 ? 1 : x.is_contiguous() ? 2 : 3;
    return mixed(mixed(static_cast<uint64_t>(x.scalar_type()), x.dim()), state);
  }
  if (value.isTuple()) return form_of(value.toTupleRef().elements().asArrayRef());
  // The members of a list or a dict count once for each form, so that its length does not matter.
  std::vector<uint64_t> members;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) members.push_back(form_of_value(item));
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) members.push_back(form_of_value(item.value()));
  }
  std::ranges::sort(members);
  members.erase(std::ranges::unique(members).begin(), members.end());
  uint64_t form = value.isNone() ? 1 : value.isBool() && value.toBool() ? 2 : 3;
  for (const uint64_t member : members) form = mixed(form, member);
  return form;
}

}  // namespace

uint64_t form_of(at::ArrayRef<c10::IValue> arguments) {
  uint64_t form = 0;
  for (const c10::IValue& argument : arguments) form = mixed(form, form_of_value(argument));
  return form;
}

std::optional<bool> CallForms::passed(uint64_t form) const {
  const size_t count = count_.load(std::memory_order_acquire);
  for (size_t i = 0; i < count; ++i) {
    if (entries_[i].form == form) return entries_[i].passed;
  }
  return count < entries_.size() ? std::nullopt : std::optional(false);
}

void CallForms::record(uint64_t form, bool passed) {
  const size_t count = count_.load(std::memory_order_relaxed);
  entries_.at(count) = {form, passed};
  count_.store(count + 1, std::memory_order_release);
}

}  // namespace jitney::torchscript
