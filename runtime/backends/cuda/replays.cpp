#include "runtime/backends/cuda/replays.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include <bit>

namespace jitney::cuda {
namespace {

constexpr int kCallsBeforeRecording = 3;
constexpr int kMaxGraphs = 32, kMaxFailures = 2;
constexpr size_t kMaxCountedShapes = 1024;
// A larger call keeps the GPU busy anyway, and its graph would hold much memory.
constexpr size_t kMaxInputBytes = size_t{4} << 20;

// All that decides which kernels a call launches. Nothing if the call is not to be replayed.
std::optional<std::vector<int64_t>> shape_of(const Arguments& arguments) {
  std::vector<int64_t> key;
  size_t bytes = 0;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      const at::Tensor& x = argument.toTensor();
      if (!x.defined() || x.layout() != at::kStrided || x.is_nested() || x.is_quantized() ||
          !x.is_non_overlapping_and_dense() || (bytes += x.nbytes()) > kMaxInputBytes) {
        return std::nullopt;
      }
      key.insert(key.end(), {x.dim(), static_cast<int64_t>(x.scalar_type())});
      key.insert(key.end(), x.sizes().begin(), x.sizes().end());
      key.insert(key.end(), x.strides().begin(), x.strides().end());
    } else if (argument.isNone()) {
      key.push_back(-1);
    } else if (argument.isBool()) {
      key.push_back(argument.toBool() ? -2 : -3);
    } else if (argument.isInt()) {
      key.insert(key.end(), {-4, argument.toInt()});
    } else if (argument.isDouble()) {
      key.insert(key.end(), {-5, std::bit_cast<int64_t>(argument.toDouble())});
    } else {
      return std::nullopt;
    }
  }
  const at::Context& context = at::globalContext();
  for (const auto op : {at::Float32Op::CONV, at::Float32Op::RNN, at::Float32Op::MATMUL}) {
    key.push_back(static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, op)));
  }
  key.push_back(context.deterministicAlgorithms() || context.deterministicCuDNN() ? 1 : 0);
  return key;
}

bool is_watched_or_cast() {
  return at::hasCallbacks() ||
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA);
}

}  // namespace

c10::IValue Replays::run(Arguments arguments, const Call& call) {
  const auto key =
      is_watched_or_cast() || Graph::is_recording(device_) ? std::nullopt : shape_of(arguments);
  if (!key) return call(std::move(arguments));

  std::unique_lock lock(mutex_);
  if (shapes_.size() >= kMaxCountedShapes) {
    std::erase_if(shapes_, [](const auto& entry) { return !entry.second.graph; });
  }
  const Graph* graph = shapes_[*key].graph.get();  // It stays for as long as this object.
  lock.unlock();
  if (graph != nullptr) return graph->replay(arguments);

  c10::IValue result = call(arguments);
  lock.lock();
  if (attempts_ >= kMaxGraphs || attempts_ - graphs_ >= kMaxFailures ||
      ++shapes_[*key].calls != kCallsBeforeRecording) {
    return result;
  }
  ++attempts_;
  shapes_[*key].graph = Graph::record(device_, arguments, call);
  if (shapes_[*key].graph && ++graphs_ == 1) report_();
  return result;
}

}  // namespace jitney::cuda
