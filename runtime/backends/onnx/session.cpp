// An ONNX Runtime session as a Program.
#include <ATen/ops/empty.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <fstream>

#include "jitney/error.h"
#include "runtime/backends/onnx/plugin.h"
#include "runtime/common/text.h"

namespace jitney::onnx {
namespace {

struct Element {
  ONNXTensorElementDataType onnx;
  at::ScalarType torch;
};

constexpr Element kElements[] = {{ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, at::kBool},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, at::kByte},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, at::kUInt16},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, at::kUInt32},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, at::kUInt64},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, at::kChar},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, at::kShort},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, at::kInt},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, at::kLong},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, at::kHalf},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, at::kBFloat16},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, at::kFloat},
                                 {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, at::kDouble}};

Ort::Env& environment() {
  // Never destroyed, since a model in a static variable may outlive it.
  static Ort::Env* const env = [] {
    auto* made = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "jitney");
    if (std::getenv("ORT_DISABLE_TELEMETRY") != std::string_view("0")) {
      made->DisableTelemetryEvents();
    }
    return made;
  }();
  return *env;
}

Ort::SessionOptions session_options(const std::string& device, int threads) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads);
  if (device == "cpu") return options;
  if (device != "cuda" && !device.starts_with("cuda:")) {
    fail<LoadError>("the device '", device, "' is not one that ONNX files run on; use cpu or cuda");
  }
  try {
    OrtCUDAProviderOptions cuda;
    cuda.device_id = std::max<int>(c10::Device(device).index(), 0);
    options.AppendExecutionProvider_CUDA(cuda);
  } catch (const Ort::Exception& error) {
    fail<LoadError>("this ONNX Runtime has no working CUDA provider (", error.what(),
                    "); build jitney against its GPU package, or use 'cpu'");
  }
  return options;
}

ValueSpec describe_value(const Ort::AllocatedStringPtr& name, const Ort::TypeInfo& type) {
  ValueSpec spec;
  spec.name = name.get();
  const auto refuse = [&] {
    fail<LoadError>("'", spec.name, "' is not a tensor of numbers or strings; export the model ",
                    "with plain tensors (for skl2onnx, with zipmap=False)");
  };
  if (type.GetONNXType() != ONNX_TYPE_TENSOR) refuse();
  const auto tensor = type.GetTensorTypeAndShapeInfo();
  if (tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    spec.type = "List[str]";
    spec.shape = {{{}, spec.name + "_length"}};
    return spec;
  }
  const auto* element = std::ranges::find(kElements, tensor.GetElementType(), &Element::onnx);
  if (element == std::end(kElements)) refuse();
  spec.dtype = element->torch;
  const std::vector<int64_t> sizes = tensor.GetShape();
  if (sizes.empty()) return spec;  // A scalar, or of unknown rank: ONNX Runtime checks which.
  std::vector<const char*> names(sizes.size());
  tensor.GetSymbolicDimensions(names.data(), names.size());
  std::vector<Dim>& shape = spec.shape.emplace();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    // Some producers give one name, such as "dynamic", to dimensions that are not equal.
    const bool named = *names[axis] != '\0' && *names[axis] != '?' &&
                       std::ranges::count(shape, names[axis], &Dim::name) == 0;
    shape.push_back(sizes[axis] >= 0
                        ? Dim{sizes[axis], ""}
                        : Dim{{}, named ? names[axis] : c10::str(spec.name, "_dim", axis)});
  }
  return spec;
}

Ort::Value from_texts(at::ArrayRef<c10::IValue> texts, std::vector<int64_t> shape) {
  const auto free = std::ranges::find(shape, -1);
  if (free != shape.end()) {
    std::ranges::replace(shape, -1, 1);
    *free = std::ssize(texts) / std::max<int64_t>(c10::multiply_integers(shape), 1);
  }
  if (c10::multiply_integers(shape) != std::ssize(texts)) shape = {std::ssize(texts)};
  Ort::Value value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                              shape.size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  for (size_t i = 0; i < texts.size(); ++i) {
    const std::string& text = texts[i].toStringRef();
    text.copy(value.GetResizedStringTensorElementBuffer(i, text.size()), text.size());
  }
  return value;
}

// The result is copied, since ONNX Runtime's memory must go back before its session ends.
c10::IValue from_value(const Ort::Value& value) {
  const auto type = value.GetTensorTypeAndShapeInfo();
  const auto* element = std::ranges::find(kElements, type.GetElementType(), &Element::onnx);
  if (element == std::end(kElements)) {
    c10::List<std::string> texts;
    for (size_t i = 0; i < type.GetElementCount(); ++i) {
      texts.push_back(value.GetStringTensorElement(i));
    }
    return texts;
  }
  at::Tensor tensor = at::empty(type.GetShape(), at::dtype(element->torch));
  if (tensor.numel() > 0) {
    std::memcpy(tensor.mutable_data_ptr(), value.GetTensorRawData(), tensor.nbytes());
  }
  return tensor;
}

// Operators that choose a path or the size of their result, and bytes that a node of each contains:
// its `op_type` field, or for `If`, whose name is short enough to occur in weights, an attribute.
constexpr std::pair<std::string_view, std::string_view> kControlFlow[] = {
    {"onnx::If", "\x0Bthen_branch"},
    {"onnx::Loop", "\x22\x04Loop"},
    {"onnx::NonZero", "\x22\x07NonZero"},
    {"onnx::Unique", "\x22\x06Unique"},
    {"onnx::Compress", "\x22\010Compress"},
    {"onnx::NonMaxSuppression", "\x22\x11NonMaxSuppression"}};

// ONNX Runtime does not show its graph, so this searches the whole file, which covers subgraphs and
// local functions too. It cannot tell a branch on sizes from one on data, and errs towards finding
// one.
std::string find_control_flow(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(size_t{1} << 20, '\0');
  constexpr size_t kOverlap = 32;
  while (
      file.read(block.data() + kOverlap, std::ssize(block) - std::streamsize{kOverlap}).gcount() >
      0) {
    const std::string_view read(block.data(), kOverlap + file.gcount());
    for (const auto& [name, bytes] : kControlFlow) {
      if (read.find(bytes) != std::string_view::npos) return std::string(name);
    }
    std::memmove(block.data(), read.end() - kOverlap, kOverlap);
  }
  return "";
}

class Session : public Program {
 public:
  Session(const char* path, const std::string& device, int threads)
      : session_([&] {
          Ort::Env& env = environment();
          return Ort::Session(env, path, session_options(device, threads));
        }()) {
    Ort::AllocatorWithDefaultOptions allocator;
    const auto add_input = [&](const Ort::AllocatedStringPtr& name, const Ort::TypeInfo& type) {
      info_.inputs.push_back(describe_value(name, type));
      input_shapes_.push_back(type.GetTensorTypeAndShapeInfo().GetShape());
    };
    for (size_t i = 0; i < session_.GetInputCount(); ++i) {
      add_input(session_.GetInputNameAllocated(i, allocator), session_.GetInputTypeInfo(i));
    }
    for (size_t i = 0; i < session_.GetOutputCount(); ++i) {
      info_.outputs.push_back(describe_value(session_.GetOutputNameAllocated(i, allocator),
                                             session_.GetOutputTypeInfo(i)));
    }
    for (const ValueSpec& output : info_.outputs) output_names_.push_back(output.name.c_str());
    const Ort::ModelMetadata metadata = session_.GetModelMetadata();
    for (const auto& key : metadata.GetCustomMetadataMapKeysAllocated(allocator)) {
      info_.metadata[key.get()] =
          metadata.LookupCustomMetadataMapAllocated(key.get(), allocator).get();
    }
    // In jitney's files these are arguments with a default. In others they are mostly weights.
    const bool exported = info_.metadata.contains("jitney.interface");
    for (size_t i = 0; exported && i < session_.GetOverridableInitializerCount(); ++i) {
      add_input(session_.GetOverridableInitializerNameAllocated(i, allocator),
                session_.GetOverridableInitializerTypeInfo(i));
      info_.inputs.back().optional = true;
    }
    info_.weight_bytes = static_cast<int64_t>(std::filesystem::file_size(path));
    info_.data_branch = find_control_flow(path);
  }

  [[nodiscard]] ProgramInfo describe() const override { return info_; }

  [[nodiscard]] std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const override {
    static const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
    std::vector<const char*> names;
    std::vector<Ort::Value> values;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].isNone()) continue;
      names.push_back(info_.inputs[i].name.c_str());
      if (inputs[i].isList()) {
        values.push_back(from_texts(inputs[i].toListRef(), input_shapes_[i]));
        continue;
      }
      inputs[i] = inputs[i].toTensor().cpu().resolve_neg().contiguous();
      const at::Tensor& dense = inputs[i].toTensor();
      const auto* element = std::ranges::find(kElements, dense.scalar_type(), &Element::torch);
      TORCH_CHECK(element != std::end(kElements), "ONNX has no ", dtype_name(dense.scalar_type()));
      values.push_back(Ort::Value::CreateTensor(memory, dense.data_ptr(), dense.nbytes(),
                                                dense.sizes().data(), dense.dim(), element->onnx));
    }
    std::vector<c10::IValue> outputs;
    for (const Ort::Value& value :
         session_.Run(Ort::RunOptions(nullptr), names.data(), values.data(), values.size(),
                      output_names_.data(), output_names_.size())) {
      outputs.push_back(from_value(value));
    }
    return outputs;
  }

 private:
  mutable Ort::Session session_;  // Run() is thread-safe, but not const.
  ProgramInfo info_;
  std::vector<std::vector<int64_t>> input_shapes_;
  std::vector<const char*> output_names_;
};

}  // namespace

Program* jitney_open_onnx(const char* path, const char* device, int threads) {
  try {
    return new Session(path, device, threads);
  } catch (const Ort::Exception& error) {
    if (error.GetOrtErrorCode() == ORT_INVALID_PROTOBUF) {
      fail<LoadError>("the file is damaged; copy or download it again");
    }
    fail<LoadError>("ONNX Runtime ", Ort::GetVersionString(), " refuses it: ", error.what());
  }
}

}  // namespace jitney::onnx
