// jitney._C: the runtime as Python sees it. The jitney package gives it its public face.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "hosted.h"
#include "jitney/jitney.h"
#include "specs.h"
#include "values.h"

namespace jitney::python {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class F>
auto without_gil(const F& work) {
  const py::gil_scoped_release release;
  return work();
}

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

py::dict name_inputs(const Model& model, const py::tuple& args, const py::dict& kwargs) {
  Arguments arguments;
  return arguments.result(model.name_inputs(arguments.by_position(model.schema(), args),
                                            arguments.by_keyword(model.schema(), kwargs)));
}

// Messages may quote a path, whose bytes need not be UTF-8.
void translate(const std::exception_ptr& thrown) {
  const auto raise = [](const char* name, const std::string& message) {
    const auto text = py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    py::set_error(py::module_::import("jitney.errors").attr(name), text);
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const LoadError& error) {
    raise("LoadError", error.what());
  } catch (const InputError& error) {
    raise("InputError", error.what());
  } catch (const Overloaded& error) {
    raise("Overloaded", error.what());
  } catch (const Error& error) {
    raise("Error", error.what());
  }
}

void bind_model(py::module_& m) {
  py::class_<ModelInfo>(m, "ModelInfo")
      .def_readonly("format", &ModelInfo::format)
      .def_readonly("methods", &ModelInfo::methods)
      .def_readonly("operators", &ModelInfo::operators)
      .def_readonly("state", &ModelInfo::state)
      .def_readonly("warnings", &ModelInfo::warnings)
      .def_readonly("weight_bytes", &ModelInfo::weight_bytes);

  py::class_<Model>(m, "Model")
      .def(py::init([](const std::filesystem::path& path, const std::string& device,
                       const std::vector<std::filesystem::path>& libraries,
                       const std::string& method, const py::function& open) {
        const LoadOptions options{
            .device = device, .op_libraries = libraries, .method = method, .host = host_of(open)};
        return without_gil([&] { return Model::load(path, options); });
      }))
      .def("call", call)
      .def("infer", infer)
      .def("name_inputs", name_inputs)
      .def("name", [](const Model& self) { return self.schema().name(); })
      .def("inputs", [](const Model& self) { return to_python(self.signature().inputs); })
      .def("outputs", [](const Model& self) { return to_python(self.signature().outputs); })
      .def("info", &Model::info, py::return_value_policy::copy)
      .def("example", [](const Model& self) { return Arguments().result(self.example()); })
      .def("method", &Model::method)
      .def("with_signature",
           [](const Model& self, const py::handle& signature, const py::dict& example) {
             NamedValues own = Arguments().flat(example);
             for (NamedValue& input : own) input.value = input.value.deepcopy();
             return self.with_signature(signature_from(signature), std::move(own));
           })
      .def(
          "stream", [](const Model& self) -> Model { return self.stream(); }, WithoutGil())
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

void bind_server(py::module_& m) {
  py::class_<Server>(m, "Server", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::map<std::string, Model>& models, const std::string& host,
                       int port, std::optional<int> workers, size_t max_queue_requests,
                       size_t max_body_bytes, int64_t timeout_ms) {
        const ServerOptions options{.host = host,
                                    .port = port,
                                    .workers = workers,
                                    .max_queue_requests = max_queue_requests,
                                    .max_body_bytes = max_body_bytes,
                                    .io_timeout = std::chrono::milliseconds(timeout_ms)};
        return without_gil([&] { return std::make_unique<Server>(models, options); });
      }))
      .def("port", &Server::port)
      .def("url", &Server::url)
      .def("stop", &Server::stop, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the type.
  py::register_local_exception_translator([](std::exception_ptr thrown) { translate(thrown); });
  m.def("cpu_capability", cpu_capability);
  m.def("thread_budget", thread_budget);
  m.def("set_thread_budget", set_thread_budget);
  bind_model(m);
  bind_server(m);
}

}  // namespace jitney::python
