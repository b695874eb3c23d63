// jitney_engine._engine: models and streams as capsules. Arrays cross through Python's buffer
// protocol, so that it needs none of NumPy's headers.
#include <Python.h>
#include <sched.h>

#include <deque>

#include "runtime/common/cgroups.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/stream.h"

namespace jitney::engine::standalone {
namespace {

using ModelPtr = std::shared_ptr<const Model>;
using Object = std::unique_ptr<PyObject, decltype([](PyObject* x) { Py_DecRef(x); })>;

struct PythonError {};  // Python's error indicator is set.

Object owned(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Object(result);
}

// Set once, by `configure`.
PyObject* make_error = nullptr;  // (status, message) -> exception
PyObject* make_array = nullptr;  // (shape, dtype) -> array
PyObject* dtypes = nullptr;      // NumPy's dtype for each jitney_dtype.

class Released {
 public:
  Released() = default;
  Released(const Released&) = delete;
  Released& operator=(const Released&) = delete;
  ~Released() { PyEval_RestoreThread(state_); }

  template <class F>
  auto with_gil(const F& work) {
    struct Held {
      ~Held() { state = PyEval_SaveThread(); }
      PyThreadState*& state;
    };
    PyEval_RestoreThread(state_);
    const Held held{state_};
    return work();
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

struct Buffer : Py_buffer {
  Buffer(PyObject* object, int flags) : Py_buffer() {
    if (PyObject_GetBuffer(object, this, flags) != 0) PyErr_Clear();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
};

template <class T>
Object capsule_of(std::unique_ptr<T> value) {
  Object capsule = owned(PyCapsule_New(value.get(), typeid(T).name(), [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, typeid(T).name()));
  }));
  std::ignore = value.release();
  return capsule;
}

template <class T>
T& contents_of(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, typeid(T).name());
  if (pointer == nullptr) throw PythonError();
  return *static_cast<T*>(pointer);
}

Object text_of(std::string_view text) {
  return owned(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

Object none() { return Object(Py_NewRef(Py_None)); }

template <class Items, class F>
Object tuple_of(const Items& items, const F& convert) {
  Object tuple = owned(PyTuple_New(std::ssize(items)));
  Py_ssize_t i = 0;
  for (const auto& item : items) PyTuple_SetItem(tuple.get(), i++, convert(item).release());
  return tuple;
}

Object shape_of(const Dims& sizes) {
  return tuple_of(sizes, [](int64_t n) { return owned(PyLong_FromLongLong(n)); });
}

Object configure(PyObject* const* args) {
  make_error = Py_NewRef(args[0]);
  make_array = Py_NewRef(args[1]);
  dtypes = Py_NewRef(args[2]);
  return none();
}

// From a path as bytes or, if the second argument is true, from a file's contents.
Object load(PyObject* const* args) {
  const Buffer given(args[0], PyBUF_SIMPLE);
  const std::string_view bytes(static_cast<const char*>(given.buf), given.len);
  auto model = std::make_unique<ModelPtr>();
  {
    const Released released;
    *model = std::make_shared<const Model>(args[1] == Py_True
                                               ? Container::from_memory(bytes)
                                               : Container::from_path(std::string(bytes).c_str()));
  }
  return capsule_of(std::move(model));
}

Object describe_model(PyObject* const* args) {
  const Model& model = *contents_of<ModelPtr>(args[0]);
  const auto port_of = [](const Port& port) {
    return owned(Py_BuildValue("NiNN", text_of(port.name).release(), static_cast<int>(port.dtype),
                               (port.sizes ? shape_of(*port.sizes) : none()).release(),
                               tuple_of(port.dimensions, text_of).release()));
  };
  const auto interface = model.container.metadata.find("jitney.interface");
  const bool has_interface = interface != model.container.metadata.end();
  return owned(Py_BuildValue("NNNN", tuple_of(model.inputs, port_of).release(),
                             tuple_of(model.outputs, port_of).release(),
                             tuple_of(model.state_names, text_of).release(),
                             text_of(has_interface ? interface->second : "").release()));
}

Object check(PyObject* const* args) {
  const ModelPtr& model = contents_of<ModelPtr>(args[0]);
  {
    const Released released;
    check_stored_answer(model);
  }
  return none();
}

Object usable_cores(PyObject* const*) {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  std::ifstream groups("/proc/self/cgroup");
  return owned(PyLong_FromLong(std::min(cores, cores_in_cgroups(groups, "/sys/fs/cgroup"))));
}

Object new_stream(PyObject* const* args) {
  const auto threads = static_cast<int>(std::clamp<long>(PyLong_AsLong(args[1]), -1, INT_MAX));
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return capsule_of(std::make_unique<Stream>(contents_of<ModelPtr>(args[0]), threads));
}

Object reset(PyObject* const* args) {
  contents_of<Stream>(args[0]).reset();
  return none();
}

std::optional<InputTensor> input_in(const Buffer& buffer) {
  if (buffer.obj == nullptr || buffer.ndim > Dims::kMaxRank) return std::nullopt;
  const std::string_view format = buffer.format;
  const std::optional<DType> dtype = format == "f"                    ? DType::float32
                                     : format == "d"                  ? DType::float64
                                     : format == "l" || format == "q" ? DType::int64
                                     : format == "B"                  ? DType::uint8
                                     : format == "?" ? std::optional(DType::boolean)
                                                     : std::nullopt;
  if (!dtype || reinterpret_cast<uintptr_t>(buffer.buf) % buffer.itemsize != 0) return std::nullopt;
  const Dims sizes(buffer.shape, buffer.shape + buffer.ndim);
  if (std::ranges::any_of(sizes, [](int64_t n) { return n > INT32_MAX; })) return std::nullopt;
  return InputTensor{*dtype, sizes, buffer.buf};
}

// Takes a stream and a tuple, and returns a list of arrays. It returns None unless every input is
// an aligned, contiguous buffer of one of the engine's dtypes.
Object run(PyObject* const* args) {
  auto& stream = contents_of<Stream>(args[0]);
  std::deque<Buffer> buffers;
  std::vector<InputTensor> inputs;
  for (Py_ssize_t i = 0; i < PyTuple_Size(args[1]); ++i) {
    const std::optional<InputTensor> input = input_in(
        buffers.emplace_back(PyTuple_GetItem(args[1], i), PyBUF_C_CONTIGUOUS | PyBUF_FORMAT));
    if (!input) return none();
    inputs.push_back(*input);
  }
  Object outputs = owned(PyList_New(0));
  struct Call {
    PyObject* outputs;
    Released released = {};
  } call{outputs.get()};
  const auto allocate = [](void* context, size_t, DType dtype, const Dims& sizes) {
    Call& current = *static_cast<Call*>(context);
    return current.released.with_gil([&] {
      const Object array = owned(
          PyObject_CallFunctionObjArgs(make_array, shape_of(sizes).get(),
                                       PyList_GetItem(dtypes, static_cast<int>(dtype)), nullptr));
      if (PyList_Append(current.outputs, array.get()) != 0) throw PythonError();
      return Buffer(array.get(), PyBUF_WRITABLE).buf;
    });
  };
  stream.run(inputs, allocate, &call);
  return outputs;
}

PyObject* raise(jitney_status status, const char* message) {
  const Object text(
      PyUnicode_DecodeUTF8(message, std::ssize(std::string_view(message)), "replace"));
  const Object error(PyObject_CallFunction(make_error, "iO", status, text.get()));
  if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  return nullptr;
}

template <Object (*Function)(PyObject* const*), Py_ssize_t Count>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != Count) return PyErr_Format(PyExc_TypeError, "expected %zd arguments", Count);
  try {
    return Function(args).release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const Failure& failure) {
    return raise(failure.status, failure.what());
  } catch (const Refusal& refusal) {
    return raise(JITNEY_REFUSED, refusal.reason);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return raise(JITNEY_REFUSED, error.what());
  }
}

template <Object (*Function)(PyObject* const*), Py_ssize_t Count>
PyMethodDef method(const char* name) noexcept {
  auto* erased = reinterpret_cast<void (*)()>(guarded<Function, Count>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {method<configure, 3>("configure"),
                         method<load, 2>("load"),
                         method<describe_model, 1>("describe"),
                         method<check, 1>("check"),
                         method<usable_cores, 0>("usable_cores"),
                         method<new_stream, 2>("new_stream"),
                         method<reset, 1>("reset"),
                         method<run, 2>("run"),
                         {}};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "_engine", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace jitney::engine::standalone

// NOLINTNEXTLINE(readability-identifier-naming,bugprone-reserved-identifier): Python sets the name.
PyMODINIT_FUNC PyInit__engine() { return PyModule_Create(&jitney::engine::standalone::definition); }
