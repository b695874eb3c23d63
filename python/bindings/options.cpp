#include "python/bindings/options.h"

#include <pybind11/stl.h>

#include "python/bindings/gil.h"

namespace jitney::python {
namespace {

// Each of these calls visit(name in Python, member) for every option.
template <class F>
void for_each_option(QueueOptions& options, const F& visit) {
  visit("batching", options.batching);
  visit("max_batch_size", options.max_batch_size);
  visit("max_queue_requests", options.max_requests);
  visit("queue_timeout", options.timeout);
  visit("max_sequences", options.max_sequences);
  visit("sequence_idle", options.sequence_idle);
  visit("run_timeout", options.run_timeout);
  visit("allow_timeout_override", options.allow_timeout_override);
  visit("delay_on_timeout", options.delay_on_timeout);
}

template <class F>
void for_each_option(ServerOptions& options, const F& visit) {
  visit("host", options.host);
  visit("port", options.port);
  visit("inference_port", options.inference_port);
  visit("management_port", options.management_port);
  visit("metrics_port", options.metrics_port);
  visit("workers", options.workers);
  visit("max_queue_requests", options.max_queue_requests);
  visit("max_queue_bytes", options.max_queue_bytes);
  visit("max_body_bytes", options.max_body_bytes);
  visit("timeout", options.io_timeout);
  visit("max_tensor_bytes", options.max_tensor_bytes);
  visit("max_json_depth", options.max_json_depth);
  visit("max_connections", options.max_connections);
  visit("shutdown_timeout", options.shutdown_timeout);
  visit("api_key", options.api_key);
  visit("allow_origins", options.allow_origins);
  visit("log_requests", options.request_log);
  visit("log_format", options.log_format);
}

// Python's value for each enumerator, in order.
py::tuple choices_of(Batching) { return py::make_tuple(py::none(), true, false); }
py::tuple choices_of(RequestLog) { return py::make_tuple("none", "failures", "all"); }
py::tuple choices_of(LogFormat) { return py::make_tuple("text", "json"); }

using Seconds = std::chrono::duration<double>;

template <class T>
constexpr bool kIsDuration = requires { typename T::period; };

template <class Options>
Options options_from(const py::handle& given) {
  Options options;
  for_each_option(options, [&]<class T>(const char* name, T& member) {
    const py::object value = given.attr(name);
    if constexpr (std::is_enum_v<T>) {
      member = static_cast<T>(py::cast<int>(choices_of(member).attr("index")(value)));
    } else if constexpr (kIsDuration<T>) {
      member = std::chrono::round<T>(Seconds(py::cast<double>(value)));
    } else {
      member = py::cast<T>(value);
    }
  });
  return options;
}

}  // namespace

QueueOptions queue_options_from(const py::handle& given) {
  return options_from<QueueOptions>(given);
}

ServerOptions server_options_from(const py::handle& given) {
  return options_from<ServerOptions>(given);
}

py::dict default_options() {
  py::dict defaults;
  const auto add = [&]<class T>(const char* name, const T& member) {
    if constexpr (std::is_enum_v<T>) {
      defaults[name] = py::object(choices_of(member)[static_cast<size_t>(member)]);
    } else if constexpr (kIsDuration<T>) {
      defaults[name] = Seconds(member).count();
    } else {
      defaults[name] = member;
    }
  };
  QueueOptions queue;
  ServerOptions server;
  for_each_option(queue, add);
  for_each_option(server, add);
  return defaults;
}

}  // namespace jitney::python
