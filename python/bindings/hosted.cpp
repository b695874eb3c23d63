#include "python/bindings/hosted.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings/gil.h"
#include "python/bindings/specs.h"

namespace jitney::python {
namespace {

py::object to_python_argument(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) return py::cast(value.toTensor());
  py::list texts;
  for (const c10::IValue& text : value.toListRef()) texts.append(text.toStringRef());
  return texts;
}

c10::IValue from_python(py::handle value) {
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  return value.cast<std::vector<std::string>>();
}

class HostedProgram : public Program {
 public:
  explicit HostedProgram(py::object program)
      : program_(std::move(program)), run_(program_.attr("run")) {}
  HostedProgram(const HostedProgram&) = delete;
  HostedProgram& operator=(const HostedProgram&) = delete;

  ~HostedProgram() override {  // NOLINT(bugprone-exception-escape): taking the GIL does not throw.
    const py::gil_scoped_acquire gil;
    program_ = run_ = py::object();
  }

  [[nodiscard]] ProgramInfo describe() const override {
    return in_python([&] {
      using Texts = std::vector<std::string>;
      return ProgramInfo{
          .inputs = specs_from(program_.attr("inputs")),
          .outputs = specs_from(program_.attr("outputs")),
          .metadata = program_.attr("metadata").cast<std::map<std::string, std::string>>(),
          .operators = program_.attr("operators").cast<Texts>(),
          .warnings = program_.attr("warnings").cast<Texts>(),
          .weight_bytes = program_.attr("weight_bytes").cast<int64_t>(),
          .data_branch = program_.attr("data_branch").cast<std::string>(),
          .optimizations = program_.attr("optimizations").cast<Texts>()};
    });
  }

  [[nodiscard]] std::optional<std::filesystem::path> as_torchscript() const override {
    return in_python([&] {
      return program_.attr("as_torchscript")().cast<std::optional<std::filesystem::path>>();
    });
  }

  [[nodiscard]] std::vector<c10::IValue> run(std::vector<c10::IValue> inputs) const override {
    return in_python([&] {
      py::list arguments;
      for (const c10::IValue& input : inputs) arguments.append(to_python_argument(input));
      std::vector<c10::IValue> outputs;
      for (const py::handle output : run_(arguments)) outputs.push_back(from_python(output));
      return outputs;
    });
  }

 private:
  py::object program_, run_;
};

}  // namespace

ProgramHost host_of(const py::function& open) {
  return [&open](const std::filesystem::path& path, const std::string& format) {
    return in_python([&] { return std::make_unique<HostedProgram>(open(path, format)); });
  };
}

}  // namespace jitney::python
