#include "jitney/engine.h"
#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/stream.h"

namespace standalone = jitney::engine::standalone;
using jitney::engine::Dims;
using jitney::engine::DType;
using standalone::Failure;

// NOLINTBEGIN(readability-identifier-naming)
struct jitney_model {
  std::shared_ptr<const standalone::Model> loaded;
  std::vector<jitney_port> inputs, outputs;
};

struct jitney_stream {
  standalone::Stream stream;
  std::vector<standalone::InputTensor> inputs;
};
// NOLINTEND(readability-identifier-naming)

namespace {

// Not a string, whose destructor would keep the library from being unloaded.
thread_local char last_error[1024];

jitney_status report(jitney_status status, std::string_view message) {
  last_error[message.copy(last_error, sizeof last_error - 1)] = '\0';
  return status;
}

template <class F>
jitney_status guarded(const F& work) {
  try {
    return work();
  } catch (const Failure& failure) {
    return report(failure.status, failure.what());
  } catch (const jitney::engine::Refusal& refusal) {
    return report(JITNEY_REFUSED, refusal.reason);
  } catch (const std::bad_alloc&) {
    return report(JITNEY_NO_MEMORY, "there is not enough memory; use smaller inputs");
  } catch (const std::exception& error) {
    return report(JITNEY_REFUSED, error.what());
  }
}

void require_argument(bool condition, const char* problem = "a pointer is null") {
  if (!condition) throw Failure(JITNEY_BAD_ARGUMENT, problem);
}

std::vector<jitney_port> c_ports(const std::vector<standalone::Port>& ports) {
  std::vector<jitney_port> result;
  for (const standalone::Port& port : ports) {
    jitney_port& to = result.emplace_back();
    to.name = port.name.c_str();
    to.dtype = static_cast<uint8_t>(port.dtype);
    to.rank = port.sizes ? port.sizes->size() : -1;
    for (int axis = 0; port.sizes && axis < to.rank; ++axis) {
      to.shape[axis] = (*port.sizes)[axis];
      to.dimensions[axis] = to.shape[axis] < 0 ? port.dimensions[axis].c_str() : nullptr;
    }
  }
  return result;
}

jitney_status load(standalone::Container container, jitney_model** model) {
  const auto loaded = std::make_shared<const standalone::Model>(std::move(container));
  *model = new jitney_model{loaded, c_ports(loaded->inputs), c_ports(loaded->outputs)};
  return JITNEY_OK;
}

bool is_aligned(const void* data, DType dtype) {
  return reinterpret_cast<uintptr_t>(data) % element_bytes(dtype) == 0;
}

standalone::InputTensor checked_input(const jitney_tensor& x) {
  const auto dtype = static_cast<DType>(std::clamp(x.dtype, -1, int{INT8_MAX}));
  require_argument(jitney::engine::is_known(dtype), "an input's dtype is not a jitney_dtype");
  require_argument(x.rank >= 0 && x.rank <= JITNEY_MAX_RANK, "an input's rank is not 0 to 8");
  const Dims sizes(x.shape, x.shape + x.rank);
  require_argument(std::ranges::all_of(sizes, [](int64_t n) { return n >= 0 && n <= INT32_MAX; }),
                   "an input has a negative or a huge size");
  const int64_t bytes = standalone::bytes_of(dtype, sizes);
  require_argument(std::cmp_less_equal(bytes, x.bytes) && (x.data != nullptr || bytes == 0),
                   "an input has fewer `bytes` than its shape needs, or no data");
  require_argument(is_aligned(x.data, dtype), "an input's data is not aligned as its type is");
  return {dtype, sizes, x.data};
}

void* describe_output(void* outputs, size_t index, DType dtype, const Dims& sizes) {
  jitney_tensor& y = static_cast<jitney_tensor*>(outputs)[index];
  y.dtype = static_cast<uint8_t>(dtype);
  y.rank = sizes.size();
  std::ranges::copy(sizes, y.shape);
  require_argument(is_aligned(y.data, dtype), "an output's data is not aligned as its type is");
  return jitney_tensor_bytes(&y) <= y.bytes ? y.data : nullptr;
}

}  // namespace

const char* jitney_error_message() { return last_error; }

jitney_status jitney_model_load(const char* path, jitney_model** model) {
  return guarded([&] {
    require_argument(path != nullptr && model != nullptr);
    *model = nullptr;
    try {
      return load(standalone::Container::from_path(path), model);
    } catch (const Failure& failure) {
      return report(failure.status, std::string("cannot load '") + path + "': " + failure.what());
    }
  });
}

jitney_status jitney_model_load_memory(const void* data, size_t bytes, jitney_model** model) {
  return guarded([&] {
    require_argument(data != nullptr && model != nullptr);
    *model = nullptr;
    return load(standalone::Container::from_memory({static_cast<const char*>(data), bytes}), model);
  });
}

void jitney_model_free(jitney_model* model) { delete model; }

const jitney_port* jitney_model_inputs(const jitney_model* model, size_t* count) {
  if (count != nullptr) *count = model == nullptr ? 0 : model->inputs.size();
  return model == nullptr ? nullptr : model->inputs.data();
}

const jitney_port* jitney_model_outputs(const jitney_model* model, size_t* count) {
  if (count != nullptr) *count = model == nullptr ? 0 : model->outputs.size();
  return model == nullptr ? nullptr : model->outputs.data();
}

jitney_status jitney_model_check(const jitney_model* model) {
  return guarded([&] {
    require_argument(model != nullptr);
    standalone::check_stored_answer(model->loaded);
    return JITNEY_OK;
  });
}

jitney_status jitney_stream_create(const jitney_model* model, int threads, jitney_stream** stream) {
  return guarded([&] {
    require_argument(model != nullptr && stream != nullptr);
    *stream = nullptr;
    *stream = new jitney_stream{{model->loaded, threads}, {}};
    return JITNEY_OK;
  });
}

void jitney_stream_reset(jitney_stream* stream) {
  if (stream != nullptr) stream->stream.reset();
}

void jitney_stream_limit_memory(jitney_stream* stream, size_t bytes) {
  if (stream == nullptr) return;
  stream->stream.runner.max_bytes = static_cast<int64_t>(std::min(bytes, size_t{1} << 56));
}

void jitney_stream_free(jitney_stream* stream) { delete stream; }

jitney_status jitney_run(jitney_stream* stream, const jitney_tensor* inputs, size_t input_count,
                         jitney_tensor* outputs, size_t output_count) {
  return guarded([&] {
    require_argument(stream != nullptr && (inputs != nullptr || input_count == 0) &&
                     (outputs != nullptr || output_count == 0));
    require_argument(output_count == stream->stream.model->outputs.size(),
                     "the count of outputs differs from that of jitney_model_outputs");
    stream->inputs.clear();
    for (size_t i = 0; i < input_count; ++i) stream->inputs.push_back(checked_input(inputs[i]));
    if (stream->stream.run(stream->inputs, describe_output, outputs)) return JITNEY_OK;
    return report(JITNEY_SMALL_BUFFER,
                  "an output's buffer is too small; give it jitney_tensor_bytes(output) bytes");
  });
}

size_t jitney_tensor_bytes(const jitney_tensor* tensor) {
  if (tensor == nullptr) return 0;
  auto bytes = static_cast<size_t>(element_bytes(static_cast<DType>(tensor->dtype)));
  for (int axis = 0; axis < std::min(tensor->rank, JITNEY_MAX_RANK); ++axis) {
    bytes *= static_cast<size_t>(tensor->shape[axis]);
  }
  return bytes;
}
