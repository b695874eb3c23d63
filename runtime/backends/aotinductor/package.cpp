#include "runtime/backends/aotinductor/package.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <sys/utsname.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <mutex>

#include "jitney/error.h"
#include "jitney/threads.h"
#include "ops/kernels/isa/features.h"
#include "runtime/backends/aotinductor/call_spec.h"
#include "runtime/backends/aotinductor/wrapper.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

#ifdef __x86_64__
#include "runtime/backends/aotinductor/extensions.h"
#endif

namespace jitney::aotinductor {
namespace {

// Returns the name of the first compiled model's record that ends with `suffix`.
std::string find_record(const Archive& archive, std::string_view suffix) {
  for (const std::string& name : archive.records()) {
    if (name.starts_with(kCompiledFolder) && name.ends_with(suffix)) return name;
  }
  fail<LoadError>("the package has no ", suffix, "; write it with aoti_compile_and_package and ",
                  "its default options");
}

// `isa` is the vector instruction set that the package records, such as "AVX512 AMX_TILE".
bool cpu_has(const std::string& isa) {
  const auto is_met = [&](const char* word, const char* feature) {
    return isa.find(word) == std::string::npos || cpu::has_feature(feature);
  };
  return is_met("AVX2", "avx2") && is_met("AVX512", "avx512vl") && is_met("VNNI", "avx512_vnni") &&
         is_met("AMX", "amx_tile");
}

// Code that was compiled for another processor would crash the process.
void check_machine(const Archive& archive, c10::Device device) {
  const json::value metadata =
      parse_json(*archive.record(find_record(archive, "wrapper_metadata.json")));
  const auto get = [&](const char* key) {
    const json::value* value = metadata.as_object().if_contains(key);
    return value == nullptr ? "" : text_of(*value);
  };
  if (get("AOTI_DEVICE_KEY") != c10::DeviceTypeName(device.type(), /*lower_case=*/true)) {
    fail<LoadError>("it was compiled for the device '", get("AOTI_DEVICE_KEY"),
                    "'; load it there, or compile it again for ", device);
  }
  utsname system{};
  uname(&system);
  const std::string machine = get("AOTI_MACHINE");
  if ((!machine.empty() && machine != system.machine) || !cpu_has(get("AOTI_CPU_ISA"))) {
    fail<LoadError>("it was compiled for ", machine, " with ", get("AOTI_CPU_ISA"),
                    ", which this processor lacks; compile it again here");
  }
#ifdef __x86_64__
  for (const std::string& name : archive.records()) {
    if (!name.starts_with(kCompiledFolder) || !name.ends_with(".so")) continue;
    if (const auto extension = missing_extension(*archive.record(name))) {
      fail<LoadError>("it was compiled for a processor with ", *extension,
                      ", which this processor lacks; compile it again here");
    }
  }
#endif
}

// Solves for each symbol from the first size that contains it, and checks the other sizes.
Symbols bind_sizes(const std::vector<Input>& expected, const std::vector<c10::IValue>& given) {
  Symbols symbols;
  for (size_t i = 0; i < expected.size(); ++i) {
    const at::Tensor& tensor = given[i].toTensor();
    TORCH_CHECK(
        tensor.scalar_type() == expected[i].dtype && tensor.dim() == std::ssize(expected[i].axes),
        "input ", i, " must be ", dtype_name(expected[i].dtype), " with ", expected[i].axes.size(),
        " dimensions");
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const Axis& axis = expected[i].axes[dim];
      const int64_t size = tensor.size(dim);
      for (const std::string& symbol : axis.size.symbols()) {
        TORCH_CHECK(size >= axis.least && size <= axis.most, "dimension ", dim, " of input ", i,
                    " is ", size, ", and the package was compiled for ", axis.least,
                    axis.most == INT64_MAX ? " or more" : c10::str(" to ", axis.most));
        if (!symbols.emplace(symbol, 0).second) continue;
        // torch.export allows only sizes that are linear in one symbol.
        const int64_t offset = axis.size.evaluate(symbols);
        symbols[symbol] = 1;
        const int64_t step = std::max<int64_t>(axis.size.evaluate(symbols) - offset, 1);
        symbols[symbol] = std::max<int64_t>((size - offset) / step, 1);
      }
      TORCH_CHECK(axis.size.evaluate(symbols) == size, "dimension ", dim, " of input ", i, " is ",
                  size, ", and the package was compiled for ", axis.size.text());
    }
  }
  return symbols;
}

// Copies an input into the strides that the compiled code assumes. That code may also write to its
// inputs.
at::Tensor laid_out(const at::Tensor& tensor, const Input& input, const Symbols& symbols,
                    c10::Device device) {
  at::DimVector strides(input.axes.size());
  int64_t dense = 1;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    const auto& stride = input.axes[dim].stride;
    strides[dim] = stride ? stride->evaluate(symbols) : dense;
    dense *= tensor.size(dim);
  }
  return at::empty_strided(tensor.sizes(), strides, tensor.options().device(device)).copy_(tensor);
}

class Package : public Program {
 public:
  Package(const std::filesystem::path& path, const std::string& model, Wrapper wrapper,
          std::optional<std::string> metadata, c10::Device device)
      : wrapper_(std::move(wrapper)),
        metadata_(std::move(metadata)),
        device_(device),
        loader_(path.string(), model, /*run_single_threaded=*/false, thread_budget(),
                device.index()) {
    if (wrapper_.written.empty()) return;
    const auto constants = loader_.get_runner()->extract_constants_map(/*use_inactive=*/false);
    for (const std::string& name : wrapper_.written) buffers_.push_back({name, constants.at(name)});
  }

  [[nodiscard]] ProgramInfo describe() const override {
    const std::vector<std::string> specs = loader_.get_call_spec();
    ProgramInfo info = describe_call(wrapper_, specs.at(0), specs.at(1), buffers_);
    if (metadata_) info.metadata = json::value_to<decltype(info.metadata)>(parse_json(*metadata_));
    return info;
  }

  [[nodiscard]] std::vector<c10::IValue> run(std::vector<c10::IValue> given) const override {
    const c10::AutoGradMode no_grad(false);
    const Symbols symbols = bind_sizes(wrapper_.inputs, given);
    std::vector<at::Tensor> inputs;
    inputs.reserve(wrapper_.inputs.size());
    for (const Input& input : wrapper_.inputs) {
      inputs.push_back(laid_out(given[inputs.size()].toTensor(), input, symbols, device_));
    }
    // The package holds one copy of the state, so each call locks it and copies its own state in.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!buffers_.empty()) lock.lock();
    for (size_t i = 0; i < buffers_.size(); ++i) {
      buffers_[i].value.toTensor().copy_(given[inputs.size() + i].toTensor());
    }
    std::vector<c10::IValue> outputs;
    for (at::Tensor& output : loader_.boxed_run(std::move(inputs))) {
      outputs.push_back(output.defined() ? c10::IValue(std::move(output)) : c10::IValue());
    }
    for (const NamedValue& buffer : buffers_) outputs.emplace_back(buffer.value.toTensor().clone());
    return outputs;
  }

 private:
  Wrapper wrapper_;
  std::optional<std::string> metadata_;  // The original's interface, if jitney optimize stored it.
  c10::Device device_;
  mutable torch::inductor::AOTIModelPackageLoader loader_;
  mutable std::mutex mutex_;
  NamedValues buffers_;
};

}  // namespace

std::unique_ptr<Program> open(const std::filesystem::path& path, const Archive& archive,
                              c10::Device device) {
  check_machine(archive, device);
  const std::filesystem::path source = find_record(archive, "wrapper.cpp");
  return std::make_unique<Package>(path, source.parent_path().filename(),
                                   read_wrapper(*archive.record(source)),
                                   archive.record("extra/jitney_metadata.json"), device);
}

}  // namespace jitney::aotinductor
