#include "runtime/model/device_transfer.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "runtime/common/values.h"

namespace jitney {
namespace {

thread_local bool is_worker = false;

// torch's allocator reuses pinned memory only after the copies from it have finished.
at::Tensor pinned_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true))
      .copy_(tensor, /*non_blocking=*/true);
}

}  // namespace

DeviceTransfer::DeviceTransfer(c10::Device device, bool stateful, const NamedValues& inputs)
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

void DeviceTransfer::make_this_thread_a_worker() { is_worker = true; }

void DeviceTransfer::synchronize(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

void DeviceTransfer::upload(std::vector<c10::IValue>& arguments) const {
  if (!staged_) return;
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return pinned_copy(tensor).to(device_, tensor.scalar_type(), /*non_blocking=*/true);
    });
  }
}

c10::IValue DeviceTransfer::download(c10::IValue result) const {
  if (!staged_) return result;
  result = map_tensors(result, [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_cpu() ? pinned_copy(tensor) : tensor.cpu();
  });
  synchronize(device_);
  return result;
}

}  // namespace jitney
