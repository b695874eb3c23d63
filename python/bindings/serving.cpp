#include "python/bindings/serving.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <atomic>

#include "jitney/batcher.h"
#include "jitney/server.h"
#include "python/bindings/blueprints.h"
#include "python/bindings/gil.h"
#include "python/bindings/options.h"
#include "python/bindings/specs.h"
#include "python/bindings/values.h"
#include "runtime/common/resident_memory.h"
#include "runtime/serving/grpc/server.h"
#include "runtime/serving/protocol/grpc_messages.h"
#include "runtime/serving/protocol/inference.h"
#include "runtime/serving/protocol/path.h"
#include "runtime/serving/servables/runners/instances.h"

namespace jitney::python {
namespace {

// Lets Python end a request that is waiting or running.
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
                             const py::object& control, const py::object& load_on_demand,
                             const py::object& register_archive) {
  ServerOptions options = server_options_from(given);
  options.decode_image = [decode = share(decode)](std::string_view bytes, const ValueSpec& spec,
                                                  const std::function<void(size_t)>& reserve) {
    std::exception_ptr refusal;  // Python's exceptions have no HTTP status.
    const auto reserve_or_raise = [&](size_t needed) {
      try {
        reserve(needed + bytes.size());  // With Python's copy of the file.
      } catch (const Error&) {
        refusal = std::current_exception();
        throw;
      }
    };
    try {
      return in_python([&] {
        return (*decode)(py::bytes(bytes), to_python({spec})[0], py::cpp_function(reserve_or_raise))
            .cast<at::Tensor>();
      });
    } catch (const Error&) {
      std::rethrow_exception(refusal ? refusal : std::current_exception());
    }
  };
  if (!load_on_demand.is_none()) {
    options.load_on_demand = [load = share(load_on_demand)](const std::string& name) {
      in_python([&] { (*load)(name); });
    };
  }
  if (!register_archive.is_none()) {
    options.register_archive = [add = share(register_archive)](const std::string& name,
                                                               const protocol::Query& query) {
      return in_python([&] {
        py::dict parameters;
        for (const auto& [key, value] : query) parameters[py::bytes(key)] = py::bytes(value);
        return (*add)(name, parameters).cast<std::string>();
      });
    };
  }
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
          .loopback = loopback,
          .for_each_header =
              [&headers](const HeaderVisitor& visit) {
                for (const auto& [name, value] : headers) visit(name, value);
              }};
}

// The status, the headers and the body.
py::tuple response_fields(Response response) {
  py::dict headers;
  response.for_each_header([&](std::string_view name, std::string_view value) {
    headers[py::str(name.data(), name.size())] = value;
  });
  const py::bytes body(response.body);
  protocol::release(response.body);
  return py::make_tuple(response.status, headers, body);
}

void handle(const Service& service, std::string method, std::string target, const Headers& headers,
            std::string_view body, bool loopback, const Cancellation& cancellation,
            const py::object& receiver) {
  Request request = make_request(std::move(method), std::move(target), headers, loopback);
  request.abandoned = cancellation.watch();
  Reply reply = [callback = share(receiver)](Response response) {
    call_back([&] { (*callback)(*response_fields(std::move(response))); });
  };
  without_gil([&] {
    request.body = body;
    service.handle(std::move(request), std::move(reply));
  });
}

// `function` takes the method, the target, the headers, the body, a function that tells whether
// the client has gone, and a function for the reply's status and body, which it must call once.
grpc::Forward forward_to(const py::object& function) {
  if (function.is_none()) return nullptr;
  return [function = share(function)](Request request, Reply reply) {
    call_back([&] {
      py::dict headers;
      for (const char* name :
           {"authorization", "x-api-key", "x-request-id", "traceparent", "content-type"}) {
        if (const auto value = request.header(name)) headers[name] = py::bytes(*value);
      }
      const py::bytes body(request.body);
      protocol::release(request.body);
      (*function)(request.method, py::bytes(request.target), headers, body,
                  py::cpp_function([gone = std::move(request.abandoned)] { return gone(); }),
                  py::cpp_function([reply = std::move(reply)](int status, std::string answer) {
                    reply({.status = status, .body = std::move(answer)});
                  }));
    });
  };
}

py::tuple read_grpc_head(std::string_view message) {
  const auto [model, version, id, call] = protocol::read_grpc_head(message);
  return py::make_tuple(py::bytes(model), py::bytes(version), py::bytes(id),
                        py::bytes(call.sequence.value_or("")), call.sequence_start,
                        call.sequence_end);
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
  m.def("resident_bytes", resident_bytes);

  py::class_<Cancellation>(m, "Cancellation")
      .def(py::init())
      .def("cancel", [](const Cancellation& self) { *self.cancelled = true; });

  m.attr("GRPC_MESSAGE_TYPE") = protocol::kGrpcMessageType;
  m.def("read_grpc_head", read_grpc_head);

  py::class_<serving::Reservation>(m, "Reservation")
      .def("try_resize", &serving::Reservation::try_resize)
      .def("set", &serving::Reservation::set);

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
      .def(py::init([](const py::handle& options, const py::object& decode,
                       const py::object& control, const py::object& load_on_demand,
                       const py::object& register_archive) {
        return std::make_shared<Service>(
            server_options(options, decode, control, load_on_demand, register_archive));
      }))
      .def("deploy",
           [](Service& self, const py::bytes& name, const py::handle& what, int64_t version,
              const py::handle& queue, std::optional<std::string> config, std::string sha256) {
             const Deployment deployment{version, queue_options_from(queue), std::move(config),
                                         std::move(sha256)};
             const std::string text = name;
             const serving::Blueprint blueprint = blueprint_from(what);
             const Deployed deployed =
                 without_gil([&] { return self.deploy(text, blueprint, deployment); });
             return std::pair(deployed.batches, deployed.reason);
           })
      .def("retire", &Service::retire, WithoutGil())
      .def("set_problem", &Service::set_problem, WithoutGil())
      .def("set_loading", &Service::set_loading, WithoutGil())
      .def("set_on_demand", &Service::set_on_demand, WithoutGil())
      .def("idle_time", &Service::idle_time, WithoutGil())
      .def("handle", handle)
      .def("reserve",
           [](const Service& self) {
             return std::make_unique<serving::Reservation>(self.memory_budget());
           })
      .def("drain", &Service::drain)
      .def("begin_shutdown", &Service::begin_shutdown)
      .def("check_access", check_access)
      .def("log", &Service::log, WithoutGil())
      .def("set_ready", &Service::set_ready)
      .def("threads_per_worker", &Service::threads_per_worker)
      .def("stop", &Service::stop, WithoutGil());

  py::class_<serving::Instances, std::shared_ptr<serving::Instances>>(
      m, "Instances", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const Service& service, const py::handle& given) {
             const serving::Launch launch = launch_from(given);
             return without_gil([&] {
               return std::make_shared<serving::Instances>(launch, service.dispatcher());
             });
           }),
           py::keep_alive<1, 2>())
      .def("greeting", &serving::Instances::greeting)
      .def("stop", &serving::Instances::stop, WithoutGil());

  py::class_<Server>(m, "Server", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::shared_ptr<Service>& service) {
        return without_gil([&] { return std::make_unique<Server>(service); });
      }))
      .def("port", &Server::port)
      .def("url", &Server::url)
      .def("stop", &Server::stop, WithoutGil());

  py::class_<grpc::Server>(m, "GrpcServer", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const std::shared_ptr<Service>& service, int port,
                       const py::object& management, const py::object& gateway) {
        const grpc::Handlers handlers{forward_to(management), forward_to(gateway)};
        return without_gil([&] { return std::make_unique<grpc::Server>(service, port, handlers); });
      }))
      .def("port", &grpc::Server::port)
      .def("close", &grpc::Server::close, WithoutGil())
      .def("wait", &grpc::Server::wait, WithoutGil());
}

}  // namespace jitney::python
