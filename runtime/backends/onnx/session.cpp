#include "runtime/backends/onnx/session.h"

#include <array>
#include <atomic>

#include "jitney/error.h"
#include "jitney/threads.h"
#include "runtime/backends/onnx/description.h"
#include "runtime/backends/onnx/external_data.h"
#include "runtime/backends/onnx/refusals.h"
#include "runtime/backends/onnx/tensors.h"
#include "runtime/common/interruption.h"
#include "runtime/common/text.h"

namespace jitney::onnx {
namespace {

// This thread's open Profiler, if any.
thread_local Profiler* active_profiler = nullptr;

// Counts the threads in the sessions' own pools, of which there may be a limited number.
class OwnPool {
 public:
  explicit OwnPool(int threads) : helpers_(threads - 1) { total_ += helpers_; }
  OwnPool(const OwnPool&) = delete;
  OwnPool& operator=(const OwnPool&) = delete;
  ~OwnPool() { total_ -= helpers_; }

  static bool has_room() { return total_ < std::max(8, 2 * thread_budget()); }

 private:
  static inline std::atomic<int> total_ = 0;
  int helpers_;
};

bool has_many_shapes(const ValueSpec& input) {
  return !input.shape ||
         std::ranges::count_if(*input.shape, [](const Dim& dim) { return !dim.size; }) > 1;
}

void use_cuda(OrtSessionOptions* options, const std::string& device) {
  const std::string index = device.starts_with("cuda:") ? device.substr(5) : "0";
  if ((device != "cuda" && !device.starts_with("cuda:")) || index.empty() ||
      index.find_first_not_of("0123456789") != std::string::npos) {
    fail<LoadError>("the device '", device, "' is not one that ONNX files run on; use cpu or cuda");
  }
  try {
    const Owned<OrtCUDAProviderOptionsV2> cuda(
        result_of<OrtCUDAProviderOptionsV2*>(ort().CreateCUDAProviderOptions),
        ort().ReleaseCUDAProviderOptions);
    // TF32, which is on by default, keeps too few bits for the same answer.
    const std::array keys{"device_id", "use_tf32"};
    const std::array values{index.c_str(), "0"};
    check(ort().UpdateCUDAProviderOptions(cuda.get(), keys.data(), values.data(), keys.size()));
    check(ort().SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get()));
  } catch (const ApiError& error) {
    fail<LoadError>(
        "the device '", device, "' needs ONNX Runtime's CUDA provider, which did not ", "start (",
        error.what(), "); install onnxruntime-gpu (jitney's extra [gpu]) in ",
        "place of onnxruntime, with the driver, CUDA and cuDNN that it needs, or use ", "'cpu'");
  }
}

// Cuts ONNX Runtime's message about a failed run down to its cause.
std::string cause_of(std::string message) {
  constexpr std::string_view kStatus = "Status Message: ";
  constexpr std::string_view kAssertionEnd = " was false. ";
  const std::string refusal = c10::str("Name:'", kRefusalPrefix);
  if (const size_t at = message.find(refusal); at != std::string::npos) {
    const size_t begin = at + refusal.size();
    return message.substr(begin, message.rfind(" #", message.find(kStatus, begin)) - begin);
  }
  // A failed assertion puts its source file, function and condition before the cause.
  const size_t status = message.rfind(kStatus);
  const size_t source = message.find('/', status);
  const size_t end = message.rfind(kAssertionEnd);
  if (status != std::string::npos && source == status + kStatus.size() &&
      end != std::string::npos) {
    message.erase(source, end + kAssertionEnd.size() - source);
  }
  return message;
}

}  // namespace

class Session : public Program {
 public:
  Session(const std::filesystem::path& path, const std::string& device, int threads)
      : description_(describe_file(path)) {
    for (const ValueSpec& output : description_.info.outputs) {
      output_names_.push_back(output.name.c_str());
    }
    const Owned<OrtSessionOptions> options(
        result_of<OrtSessionOptions*>(ort().CreateSessionOptions), ort().ReleaseSessionOptions);
    // It would keep a memory pattern for every shape that it ever sees.
    if (std::ranges::any_of(description_.info.inputs, has_many_shapes)) {
      check(ort().DisableMemPattern(options.get()));
    }
    if (threads == 1 || OwnPool::has_room()) {
      pool_.emplace(threads);
      check(ort().SetIntraOpNumThreads(options.get(), threads));
    } else {
      check(ort().DisablePerSessionThreads(options.get()));
    }
    if (device != "cpu") use_cuda(options.get(), device);
    Profiler* profiler = active_profiler;
    if (profiler != nullptr) check(ort().EnableProfiling(options.get(), profiler->prefix_.c_str()));
    const ExternalData weights(path, description_, options.get());
    session_.reset(result_of<OrtSession*>(ort().CreateSession, ort().environment,
                                          weights.model_path().c_str(), options.get()),
                   ort().ReleaseSession);
    if (profiler != nullptr) profiler->latest_ = session_;
  }

  [[nodiscard]] ProgramInfo describe() const override { return description_.info; }

  [[nodiscard]] std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const override {
    std::vector<Owned<OrtValue>> owned;
    owned.reserve(inputs.size() + output_names_.size());
    c10::SmallVector<const char*, 8> names;
    c10::SmallVector<const OrtValue*, 8> values;
    for (size_t i = 0; i < inputs.size(); ++i) {
      c10::IValue& input = inputs[i];
      if (input.isNone()) continue;
      if (input.isTensor()) input = input.toTensor().cpu().resolve_neg().contiguous();
      owned.push_back(input.isTensor()
                          ? view_tensor(input.toTensor())
                          : copy_strings(text_array(input, description_.info.inputs[i].shape)));
      names.push_back(description_.info.inputs[i].name.c_str());
      values.push_back(owned.back().get());
    }
    c10::SmallVector<OrtValue*, 8> results(output_names_.size(), nullptr);
    const Owned<OrtRunOptions> options(result_of<OrtRunOptions*>(ort().CreateRunOptions),
                                       ort().ReleaseRunOptions);
    const std::stop_callback stop(current_stop_token(), [&] {
      ort().ReleaseStatus(ort().RunOptionsSetTerminate(options.get()));
    });
    try {
      check(ort().Run(session_.get(), options.get(), names.data(), values.data(), values.size(),
                      output_names_.data(), results.size(), results.data()));
    } catch (const ApiError& error) {
      throw std::runtime_error(cause_of(error.what()));
    }
    for (OrtValue* result : results) owned.emplace_back(result, ort().ReleaseValue);
    std::vector<c10::IValue> outputs;
    outputs.reserve(results.size());
    for (OrtValue* result : results) {
      outputs.push_back(copy_output(result, description_.info.outputs[outputs.size()]));
    }
    return outputs;
  }

 private:
  Description description_;
  std::vector<const char*> output_names_;
  std::optional<OwnPool> pool_;
  std::shared_ptr<OrtSession> session_;
};

std::unique_ptr<Program> open(const std::filesystem::path& path, const std::string& device,
                              int threads) {
  try {
    return std::make_unique<Session>(path, device, threads);
  } catch (const ApiError& error) {
    if (error.code == kInvalidProtobuf) {
      fail<LoadError>("the file is damaged; copy or download it again");
    }
    fail<LoadError>("ONNX Runtime ", ort().version, " refuses it: ", error.what());
  }
}

Profiler::Profiler(const std::filesystem::path& folder) : prefix_(folder / "profile") {
  active_profiler = this;
}

void Profiler::close() {
  if (active_profiler == this) active_profiler = nullptr;
  latest_ = nullptr;
}

std::filesystem::path Profiler::finish() {
  if (!has_model())
    fail<Error>("there is no profile; load an ONNX model while the profiler is open");
  char* name = result_of<char*>(ort().SessionEndProfiling, latest_.get(), ort().allocator);
  std::filesystem::path path = name;
  check(ort().AllocatorFree(ort().allocator, name));
  return path;
}

}  // namespace jitney::onnx
