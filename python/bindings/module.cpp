// jitney._C: the runtime's bindings. The jitney package wraps them in the public API.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "jitney/jitney.h"
#include "python/bindings/backends.h"
#include "python/bindings/flat_names.h"
#include "python/bindings/gil.h"
#include "python/bindings/hosted.h"
#include "python/bindings/serving.h"
#include "python/bindings/specs.h"
#include "python/bindings/tokenizer.h"
#include "python/bindings/torchscript.h"
#include "python/bindings/values.h"
#include "python/bindings/verify.h"
#include "python/bindings/weight_watch.h"

namespace jitney::python {
namespace {

// The runtime gets copies of the arguments, so that the last reference to an array is dropped
// here, where the GIL is held anyway.
py::object call(const Model& model, const py::tuple& args, const py::dict& kwargs) {
  Arguments arguments;
  const auto positional = arguments.by_position(model.schema(), args);
  const NamedValues keywords = arguments.by_keyword(model.schema(), kwargs);
  return arguments.result(without_gil([&] { return model.call(positional, keywords); }));
}

py::dict infer(const Model& model, const py::dict& inputs) {
  Arguments arguments;
  const NamedValues named = arguments.flat(inputs);
  return arguments.result(without_gil([&] { return model.infer(named); }));
}

std::vector<PlanStep> explain(const Model& model, const py::tuple& args, const py::dict& kwargs) {
  Arguments arguments;
  const auto positional = arguments.by_position(model.schema(), args);
  const NamedValues keywords = arguments.by_keyword(model.schema(), kwargs);
  return without_gil([&] { return model.explain(positional, keywords); });
}

std::vector<PlanStep> explain_flat(const Model& model, const py::dict& inputs) {
  Arguments arguments;
  const NamedValues named = arguments.flat(inputs);
  return without_gil([&] { return model.explain_flat(named); });
}

py::dict name_inputs(const Model& model, const py::tuple& args, const py::dict& kwargs) {
  Arguments arguments;
  return arguments.result(model.name_inputs(arguments.by_position(model.schema(), args),
                                            arguments.by_keyword(model.schema(), kwargs)));
}

using MappingPairs = std::vector<std::pair<std::string, std::optional<std::vector<int64_t>>>>;

std::vector<NameMapping> mappings_from(const MappingPairs& pairs) {
  std::vector<NameMapping> mappings;
  for (const auto& [target, shape] : pairs) mappings.push_back({target, shape});
  return mappings;
}

void bind_model(py::module_& m) {
  py::class_<ModelInfo>(m, "ModelInfo")
      .def_readonly("format", &ModelInfo::format)
      .def_readonly("methods", &ModelInfo::methods)
      .def_readonly("operators", &ModelInfo::operators)
      .def_readonly("state", &ModelInfo::state)
      .def_readonly("warnings", &ModelInfo::warnings)
      .def_readonly("weight_bytes", &ModelInfo::weight_bytes)
      .def_readonly("optimizations", &ModelInfo::optimizations)
      .def_readonly("precision_error", &ModelInfo::precision_error)
      .def_readonly("data_branch", &ModelInfo::data_branch);

  py::class_<PlanStep>(m, "PlanStep")
      .def_readonly("kernel", &PlanStep::kernel)
      .def_readonly("reason", &PlanStep::reason)
      .def_readonly("operator_name", &PlanStep::operator_name)
      .def_readonly("source", &PlanStep::source)
      .def_readonly("sizes", &PlanStep::sizes)
      .def_readonly("strides", &PlanStep::strides)
      .def_readonly("multiply_adds", &PlanStep::multiply_adds)
      .def_readonly("seconds", &PlanStep::seconds);

  py::class_<Model>(m, "Model")
      .def(py::init([](const std::filesystem::path& path, const std::string& device,
                       const std::vector<std::filesystem::path>& libraries,
                       const std::string& method, std::optional<int> threads,
                       const py::function& open, bool optimize, bool allow_native_code,
                       bool bfloat16) {
        const LoadOptions options{.device = device,
                                  .op_libraries = libraries,
                                  .method = method,
                                  .threads = threads,
                                  .host = host_of(open),
                                  .optimize = optimize,
                                  .allow_native_code = allow_native_code,
                                  .precision = bfloat16 ? Precision::bfloat16 : Precision::saved};
        return without_gil([&] { return Model::load(path, options); });
      }))
      .def("call", call)
      .def("infer", infer)
      .def("explain", explain)
      .def("explain_flat", explain_flat)
      .def("name_inputs", name_inputs)
      .def("name", [](const Model& self) { return self.schema().name(); })
      .def("inputs", [](const Model& self) { return to_python(self.signature().inputs); })
      .def("outputs", [](const Model& self) { return to_python(self.signature().outputs); })
      .def("info", &Model::info, py::return_value_policy::copy)
      .def("example", [](const Model& self) { return Arguments().result(self.example()); })
      .def("parameters", [](const Model& self) { return Arguments().result(self.parameters()); })
      .def("method", &Model::method)
      .def("with_signature",
           [](const Model& self, const py::handle& signature, const py::dict& example) {
             NamedValues own = Arguments().flat(example);
             for (NamedValue& input : own) input.value = input.value.deepcopy();
             return self.with_signature(signature_from(signature), std::move(own));
           })
      .def("with_name_mapping",
           [](const Model& self, const py::handle& signature, const MappingPairs& inputs,
              const MappingPairs& outputs) {
             return self.with_name_mapping(signature_from(signature), mappings_from(inputs),
                                           mappings_from(outputs));
           })
      .def("stored_tokenizer", [](const Model& self) { return py::bytes(self.stored_tokenizer()); })
      .def("with_tokenizer",
           [](const Model& self, const py::object& tokenizer) {
             return self.with_tokenizer(tokenizer_of(tokenizer));
           })
      .def("without_tokenizer", &Model::without_tokenizer)
      .def("takes_text", [](const Model& self) { return self.text_input() != nullptr; })
      .def(
          "stream", [](const Model& self) -> Model { return self.stream(); }, WithoutGil())
      .def("clone", &Model::clone, WithoutGil())
      .def("perturbed", &Model::perturbed, WithoutGil())
      .def("reset", &Model::reset, WithoutGil());

  m.def("extra_files",
        [](const std::string& method, const py::handle& signature, const py::dict& example) {
          py::dict files;
          for (const auto& [name, bytes] :
               extra_files(method, signature_from(signature), Arguments().flat(example))) {
            files[py::str(name)] = py::bytes(bytes);
          }
          return files;
        });
}

// Under pickle's protocols 0 and 1, a pybind11 object would abort the process.
void refuse_pickling(const py::module_& m) {
  for (const auto& [name, type] : py::dict(m.attr("__dict__"))) {
    if (!py::isinstance<py::type>(type)) continue;
    const auto refuse = [what = py::cast<std::string>(name)](const py::object&) {
      throw Error("a jitney " + what +
                  " cannot be pickled; pass the model's path, and load it in the other process");
    };
    type.attr("__reduce__") = py::cpp_function(refuse, py::is_method(type));
  }
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the type.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    if (const py::object error = error_object(thrown))
      return py::set_error(py::type::of(error), error);
    std::rethrow_exception(thrown);
  });
  m.def("cpu_capability", cpu_capability);
  m.def("has_cuda_kernels", has_cuda_kernels);
  m.def("thread_budget", thread_budget);
  m.def("set_thread_budget", set_thread_budget);
  bind_model(m);
  bind_backends(m);
  bind_flat_names(m);
  bind_serving(m);
  bind_torchscript(m);
  bind_verify(m);
  bind_weight_watch(m);
  refuse_pickling(m);
}

}  // namespace jitney::python
