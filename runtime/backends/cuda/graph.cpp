// torch's own CUDAGraph is not used: it ties the process's random generator to a recording, and
// leaves it unusable when the recording fails, which here is an ordinary event.
#include "runtime/backends/cuda/graph.h"

#ifdef JITNEY_WITH_CUDA

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/common/values.h"

namespace jitney::cuda {
namespace {

constexpr size_t kLanesPerDevice = 4;

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("a CUDA graph failed: ") + cudaGetErrorString(status));
}

// A CUDA stream with a pool of memory. Its graphs run one at a time, so they share that memory and
// cuBLAS's workspace. Lanes last as long as the process, since torch keeps such a workspace for
// every stream that it has seen.
struct Lane {
  explicit Lane(c10::Device device) : stream(own_stream(device)) {}

  static c10::cuda::CUDAStream own_stream(c10::Device device) {
    cudaStream_t created = nullptr;  // torch's own streams are shared out to anyone who asks.
    check_cuda(cudaSetDevice(device.index()));
    check_cuda(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    return c10::cuda::getStreamFromExternal(created, device.index());
  }

  static Lane& next(c10::Device device) {
    static std::mutex guard;
    static size_t count = 0;
    static auto& lanes = *new std::map<std::pair<int, size_t>, Lane>;
    const std::scoped_lock lock(guard);
    return lanes.try_emplace({device.index(), count++ % kLanesPerDevice}, device).first->second;
  }

  [[nodiscard]] c10::MempoolId_t pool() const { return {0, reinterpret_cast<uintptr_t>(this)}; }

  std::mutex mutex;
  c10::cuda::CUDAStream stream;
};

void order(c10::Stream first, c10::Stream second) {
  c10::Event done(at::kCUDA);
  done.record(first);
  done.block(second);
}

// From torch 2.12 on, the allocator must be told apart from the pool that a stream is recording.
void mark_recording(auto* allocator, c10::DeviceIndex device, bool begins) {
  if constexpr (requires { allocator->markCaptureBegin(device); }) {
    begins ? allocator->markCaptureBegin(device) : allocator->markCaptureEnd(device);
  }
}

bool is_on_device(const void* pointer) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, pointer));
  return attributes.type == cudaMemoryTypeDevice;
}

bool uses_only_the_device(cudaGraph_t graph) {
  size_t count = 0;
  check_cuda(cudaGraphGetNodes(graph, nullptr, &count));
  if (count == 0) return false;
  std::vector<cudaGraphNode_t> nodes(count);
  check_cuda(cudaGraphGetNodes(graph, nodes.data(), &count));
  return std::ranges::all_of(nodes, [](cudaGraphNode_t node) {
    cudaGraphNodeType type{};
    check_cuda(cudaGraphNodeGetType(node, &type));
    if (type != cudaGraphNodeTypeMemcpy) return type != cudaGraphNodeTypeHost;
    cudaMemcpy3DParms copy{};
    check_cuda(cudaGraphMemcpyNodeGetParams(node, &copy));
    return is_on_device(copy.srcPtr.ptr) && is_on_device(copy.dstPtr.ptr);
  });
}

class RecordedGraph : public Graph {
 public:
  // Throws if the call cannot be recorded.
  RecordedGraph(c10::Device device, const Arguments& arguments, const Call& call)
      : lane_(Lane::next(device)) {
    const std::scoped_lock lock(lane_.mutex);
    const c10::InferenceMode ordinary_tensors(false);
    const c10::AutoGradMode no_grad(false);
    for (const c10::IValue& argument : arguments) {
      inputs_.push_back(map_tensors(argument, [&](const at::Tensor& x) {
        return x.to(device, x.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
      }));
    }
    order(c10::cuda::getCurrentCUDAStream(), lane_.stream);
    const c10::cuda::CUDAStreamGuard on_lane(lane_.stream);
    const auto wait = c10::make_scope_exit([&] { cudaStreamSynchronize(lane_.stream); });
    const auto graph = capture(call);
    TORCH_CHECK(uses_only_the_device(graph.get()));
    check_cuda(cudaGraphInstantiate(&executable_, graph.get(), 0));
  }
  RecordedGraph(const RecordedGraph&) = delete;
  RecordedGraph& operator=(const RecordedGraph&) = delete;
  ~RecordedGraph() override {
    const std::scoped_lock lock(lane_.mutex);
    cudaStreamSynchronize(lane_.stream);
    cudaGraphExecDestroy(executable_);
  }

  [[nodiscard]] c10::IValue replay(const Arguments& arguments) const override {
    const c10::cuda::CUDAGuard device(lane_.stream.device());
    const c10::AutoGradMode no_grad(false);
    const c10::cuda::CUDAStream caller = c10::cuda::getCurrentCUDAStream();
    // The graph runs on the caller's stream. The lane's stream only orders the lane's replays.
    const std::scoped_lock lock(lane_.mutex);
    order(lane_.stream, caller);
    const auto then_the_next = c10::make_scope_exit([&] { order(caller, lane_.stream); });
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isTensor()) inputs_[i].toTensor().copy_(arguments[i].toTensor());
    }
    check_cuda(cudaGraphLaunch(executable_, caller));
    return map_tensors(result_, [](const at::Tensor& x) { return x.clone(); });
  }

 private:
  using Captured = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;

  Captured capture(const Call& call) {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    const c10::DeviceIndex device = lane_.stream.device_index();
    allocator::beginAllocateToPool(
        device, lane_.pool(), [own = lane_.stream.stream()](cudaStream_t s) { return s == own; });
    const auto end_pool =
        c10::make_scope_exit([&] { allocator::endAllocateToPool(device, lane_.pool()); });
    call(inputs_);  // The libraries set up their handles and workspaces for this stream.

    cudaGraph_t graph = nullptr;
    std::exception_ptr failure;
    mark_recording(allocator::get(), device, true);
    const auto unmark =
        c10::make_scope_exit([&] { mark_recording(allocator::get(), device, false); });
    check_cuda(cudaStreamBeginCapture(lane_.stream, cudaStreamCaptureModeThreadLocal));
    try {
      result_ = call(inputs_);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    check_cuda(cudaStreamEndCapture(lane_.stream, &graph));
    Captured captured(graph, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    return captured;
  }

  Lane& lane_;
  Arguments inputs_;
  c10::IValue result_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace

std::unique_ptr<Graph> Graph::record(c10::Device device, const Arguments& arguments,
                                     const Call& call) {
  const c10::cuda::CUDAGuard guard(device);
  try {
    return std::make_unique<RecordedGraph>(guard.current_device(), arguments, call);
  } catch (const std::exception&) {
    return nullptr;
  }
}

bool Graph::is_recording(c10::Device device) {
  cudaStreamCaptureStatus status{};
  check_cuda(cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(device.index()), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace jitney::cuda

#else

namespace jitney::cuda {

std::unique_ptr<Graph> Graph::record(c10::Device, const Arguments&, const Call&) { return nullptr; }
bool Graph::is_recording(c10::Device) { return false; }

}  // namespace jitney::cuda

#endif
