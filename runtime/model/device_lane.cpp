#include "runtime/model/device_lane.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "runtime/common/values.h"

namespace jitney {
namespace {

thread_local bool is_worker = false;

// torch keeps such memory for reuse, and not before a copy from it has ended.
at::Tensor pinned_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true))
      .copy_(tensor, /*non_blocking=*/true);
}

}  // namespace

DeviceLane::DeviceLane(c10::Device device, bool stateful, const NamedValues& inputs)
    : device_(device),
      staged_(!device.is_cpu() && is_worker && std::ranges::all_of(inputs, [](const auto& input) {
        return !input.value.isTensor() || input.value.toTensor().is_cpu();
      })) {
  if (!staged_ || stateful) return;
  thread_local std::unordered_map<c10::Device, c10::Stream> streams;
  if (!streams.contains(device)) {
    streams.emplace(device, c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
  }
  stream_.reset_stream(streams.at(device));
}

void DeviceLane::make_this_thread_a_worker() { is_worker = true; }

void DeviceLane::settle(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

void DeviceLane::upload(std::vector<c10::IValue>& arguments) const {
  if (!staged_) return;
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return pinned_copy(tensor).to(device_, tensor.scalar_type(), /*non_blocking=*/true);
    });
  }
}

c10::IValue DeviceLane::download(c10::IValue result) const {
  if (!staged_) return result;
  result = map_tensors(result, [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_cpu() ? pinned_copy(tensor) : tensor.cpu();
  });
  settle(device_);
  return result;
}

}  // namespace jitney
