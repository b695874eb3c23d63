#include "python/bindings/serving.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <atomic>

#include "jitney/batcher.h"
#include "jitney/server.h"
#include "python/bindings/gil.h"
#include "python/bindings/options.h"
#include "python/bindings/specs.h"
#include "python/bindings/values.h"

namespace jitney::python {
namespace {

// Lets Python drop a request that is waiting.
struct Cancellation {
  std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>(false);

  [[nodiscard]] std::function<bool()> watch() const {
    return [flag = cancelled] { return flag->load(); };
  }
};

// Runs a Python callback on a worker, where an exception has no caller and can only be logged.
template <class F>
void call_back(const F& work) {
  const py::gil_scoped_acquire gil;
  try {
    work();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("a callback of jitney's");
  }
}

ServerOptions server_options(const py::handle& given, const py::object& decode,
                             const py::object& control) {
  ServerOptions options = server_options_from(given);
  options.decode_image = [decode = share(decode)](std::string_view bytes, const ValueSpec& spec) {
    return in_python(
        [&] { return (*decode)(py::bytes(bytes), to_python({spec})[0]).cast<at::Tensor>(); });
  };
  if (control.is_none()) return options;
  options.control = [control = share(control)](const std::string& name, bool load) {
    in_python([&] { (*control)(py::bytes(name), load); });
  };
  return options;
}

void submit(Batcher& batcher, const Model& model, const py::dict& inputs, CallOptions options,
            const Cancellation& cancellation, bool named, const py::object& callback) {
  // The converter remembers the read-only arrays among the inputs, whose memory a result must not
  // share.
  const auto arguments = std::make_shared<Arguments>();
  NamedValues values = arguments->flat(inputs);
  options.abandoned = cancellation.watch();
  const Batcher::Done done = [=, callback = share(callback)](const c10::IValue& result,
                                                             const std::exception_ptr& error) {
    call_back([&] {
      py::object answer = py::none();
      py::object failure = py::none();
      try {
        if (error) std::rethrow_exception(error);
        answer = named ? arguments->result(model.outputs_of(result)) : arguments->result(result);
      } catch (const Error&) {
        failure = error_object(std::current_exception());
      } catch (const std::exception& other) {
        failure = error_object(std::make_exception_ptr(Error(other.what())));
      }
      (*callback)(answer, failure);
    });
  };
  without_gil([&] { batcher.submit(std::move(values), std::move(options), done); });
}

// The headers' names are in lower case.
using Headers = std::map<std::string, std::string>;

// The request refers to `headers`, which must outlive it.
Request make_request(std::string method, std::string target, const Headers& headers,
                     bool loopback) {
  return {.method = std::move(method),
          .target = std::move(target),
          .body = {},
          .header = [&headers](std::string_view name) -> std::optional<std::string_view> {
            std::string lower(name);
            std::ranges::transform(lower, lower.begin(),
                                   [](unsigned char c) { return std::tolower(c); });
            const auto found = headers.find(lower);
            if (found == headers.end()) return std::nullopt;
            return found->second;
          },
          .loopback = loopback};
}

// The status, the headers and the body.
py::tuple response_fields(const Response& response) {
  py::dict headers;
  response.for_each_header([&](std::string_view name, std::string_view value) {
    headers[py::str(name.data(), name.size())] = value;
  });
  return py::make_tuple(response.status, headers, py::bytes(response.body));
}

void handle(const Service& service, std::string method, std::string target, const Headers& headers,
            std::string body, bool loopback, const Cancellation& cancellation,
            const py::object& callback) {
  Request request = make_request(std::move(method), std::move(target), headers, loopback);
  request.body = std::move(body);
  request.abandoned = cancellation.watch();
  Reply reply = [callback = share(callback)](const Response& response) {
    call_back([&] { (*callback)(*response_fields(response)); });
  };
  without_gil([&] { service.handle(std::move(request), std::move(reply)); });
}

std::optional<py::tuple> check_access(const Service& service, std::string method,
                                      std::string target, const Headers& headers, bool loopback) {
  const std::optional<Response> response =
      service.check_access(make_request(std::move(method), std::move(target), headers, loopback));
  return response ? std::optional(response_fields(*response)) : std::nullopt;
}

}  // namespace

void bind_serving(py::module_& m) {
  m.def("default_options", default_options);

  py::class_<Cancellation>(m, "Cancellation")
      .def(py::init())
      .def("cancel", [](const Cancellation& self) { *self.cancelled = true; });

  py::class_<Batcher>(m, "Batcher", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const Model& model, const py::handle& queue, std::optional<int> workers) {
        const QueueOptions options = queue_options_from(queue);
        return without_gil([&] { return std::make_unique<Batcher>(model, options, workers); });
      }))
      .def("submit",
           [](Batcher& self, const Model& model, const py::dict& inputs,
              std::optional<std::chrono::microseconds> timeout, std::optional<std::string> sequence,
              bool start, bool end, const Cancellation& cancellation, bool named,
              const py::object& callback) {
             const CallOptions options{.timeout = timeout,
                                       .sequence = std::move(sequence),
                                       .sequence_start = start,
                                       .sequence_end = end};
             submit(self, model, inputs, options, cancellation, named, callback);
           })
      .def("batches", &Batcher::batches)
      .def("reason", &Batcher::reason)
      .def("close", &Batcher::close, WithoutGil());

  py::class_<Service, std::shared_ptr<Service>>(m, "Service",
                                                py::release_gil_before_calling_cpp_dtor())
      .def(py::init(
          [](const py::handle& options, const py::object& decode, const py::object& control) {
            return std::make_shared<Service>(server_options(options, decode, control));
          }))
      .def("deploy",
           [](Service& self, const py::bytes& name, const Model& model, int64_t version,
              const py::handle& queue, std::optional<std::string> config) {
             const Deployment deployment{version, queue_options_from(queue), std::move(config)};
             const std::string text = name;
             const Deployed deployed =
                 without_gil([&] { return self.deploy(text, model, deployment); });
             return std::pair(deployed.batches, deployed.reason);
           })
      .def("retire", &Service::retire, WithoutGil())
      .def("set_problem", &Service::set_problem, WithoutGil())
      .def("handle", handle)
      .def("check_access", check_access)
      .def("log", &Service::log, WithoutGil())
      .def("set_ready", &Service::set_ready)
      .def("threads_per_worker", &Service::threads_per_worker)
      .def("stop", &Service::stop, WithoutGil());

  py::class_<Server>(m, "Server", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::shared_ptr<Service>& service) {
        return without_gil([&] { return std::make_unique<Server>(service); });
      }))
      .def("port", &Server::port)
      .def("url", &Server::url)
      .def("stop", &Server::stop, WithoutGil());
}

}  // namespace jitney::python
