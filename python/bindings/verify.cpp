// Binds runtime/verify for the Python package jitney.verify. The GIL stays held, since the models
// that these functions run are Python callables.
#include "python/bindings/verify.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings/gil.h"
#include "python/bindings/values.h"
#include "runtime/verify/checker.h"
#include "runtime/verify/loss.h"
#include "runtime/verify/probes.h"

namespace jitney::python {
namespace {

NamedValues inputs_from(const py::handle& inputs) {
  return Arguments().flat(py::cast<py::dict>(inputs));
}

py::dict inputs_to_python(const NamedValues& inputs) { return Arguments().result(inputs); }

// An answer travels as pairs of a name and a value, since its names may all be empty.
NamedValues answer_from(const py::handle& pairs) {
  NamedValues answer;
  for (const py::handle pair : pairs) {
    py::dict single;
    single[pair[py::int_(0)]] = pair[py::int_(1)];
    answer.push_back(std::move(Arguments().flat(single).front()));
  }
  return answer;
}

std::vector<NamedValues> each(const py::handle& items, NamedValues (*convert)(const py::handle&)) {
  std::vector<NamedValues> all;
  for (const py::handle item : items) all.push_back(convert(item));
  return all;
}

py::list calls_to_python(verify::Calls calls) {
  py::list all;
  for (const NamedValues& inputs : calls) all.append(inputs_to_python(inputs));
  return all;
}

// `call` is a function from inputs to an answer. Errors other than InputError pass through.
verify::Call call_from(const py::object& call) {
  return [call](const NamedValues& inputs) {
    try {
      return answer_from(call(inputs_to_python(inputs)));
    } catch (const py::error_already_set& error) {
      if (error.matches(py::module_::import("jitney.errors").attr("InputError"))) rethrow(error);
      throw;
    }
  };
}

verify::Subject subject_from(const py::function& start) {
  return [start] { return call_from(start()); };
}

py::list probes_to_python(const std::vector<verify::Probe>& probes) {
  py::list all;
  for (const auto& [label, calls, resizes, same_form] : probes) {
    all.append(py::make_tuple(label, calls_to_python(calls), resizes, same_form));
  }
  return all;
}

py::tuple check(const py::function& candidate, const py::list& calls, const py::list& expected,
                const std::optional<py::function>& original,
                const std::optional<py::function>& perturb, bool rounds, bool nan_spreads) {
  const verify::Perturber perturber = [&](verify::Calls so_far) {
    std::vector<NamedValues> others;
    if (perturb) others = each((*perturb)(calls_to_python(so_far)), answer_from);
    if (!original) return others;
    std::ranges::move(verify::perturbing_inputs(subject_from(*original))(so_far),
                      std::back_inserter(others));
    return others;
  };
  const verify::Verdict verdict =
      verify::check(subject_from(candidate), each(calls, inputs_from), each(expected, answer_from),
                    perturber, {rounds, nan_spreads});
  constexpr std::array kOutcomes{"same", "refused", "wrong"};
  return py::make_tuple(kOutcomes.at(static_cast<size_t>(verdict.outcome)), verdict.agreed,
                        verdict.error, verdict.problem);
}

}  // namespace

void bind_verify(py::module_& m) {
  m.def("difference", [](const py::list& actual, const py::list& expected, bool rounds,
                         bool nan_spreads, const py::function& perturbed) {
    return verify::difference(answer_from(actual), answer_from(expected), {rounds, nan_spreads},
                              [&] { return each(perturbed(), answer_from); });
  });
  m.def("measure_loss", [](const py::list& actual, const py::list& expected) {
    const auto loss = verify::measure_loss(each(actual, answer_from), each(expected, answer_from));
    return py::make_tuple(loss.error, loss.choices, loss.changed_choices);
  });
  m.def("rounds_to_integers", verify::rounds_to_integers);
  m.def("random_tensor", [](at::ScalarType dtype, const std::vector<int64_t>& shape,
                            uint64_t seed) { return verify::random_tensor(dtype, shape, seed); });
  m.def("resized", [](const py::dict& inputs, const std::vector<verify::Axis>& axes, int64_t size) {
    return inputs_to_python(verify::resized(inputs_from(inputs), axes, size));
  });
  m.def("make_probes", [](const py::dict& example, const verify::FreeAxes& free,
                          const std::vector<double>& thresholds, bool stateful, bool nan) {
    return probes_to_python(
        verify::make_probes(inputs_from(example), {free, thresholds, stateful, nan}));
  });
  m.def("proportional_probes", [](const py::dict& example, const verify::FreeAxes& free) {
    return probes_to_python(verify::proportional_probes(inputs_from(example), free));
  });
  m.def("find_stand_in", [](const py::function& model, const py::dict& example) {
    const auto found = verify::find_stand_in(subject_from(model), inputs_from(example));
    return inputs_to_python(found.value_or(NamedValues()));
  });
  // The results are kept as the Python objects that the model returned.
  m.def("answers_to", [](const py::function& start, const py::iterable& calls) {
    py::list results;
    const py::object call = start();
    const py::cpp_function record([&](const py::object& inputs) {
      results.append(call(inputs));
      return py::list();
    });
    verify::answers_to([&] { return call_from(record); }, each(calls, inputs_from));
    return results;
  });
  m.def("check", check);
}

}  // namespace jitney::python
