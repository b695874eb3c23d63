#include "jitney/model.h"

#include <algorithm>
#include <mutex>

#include "runtime/backends/open.h"
#include "runtime/common/flat_names.h"
#include "runtime/common/interruption.h"
#include "runtime/common/text.h"
#include "runtime/common/thread_share.h"
#include "runtime/common/values.h"
#include "runtime/model/arguments.h"
#include "runtime/model/device_transfer.h"
#include "runtime/model/name_mapping.h"
#include "runtime/model/op_library.h"
#include "runtime/model/text_input.h"

namespace jitney {

struct Model::Entry {
  size_t method;
  Signature signature;
  NamedValues example;
  std::optional<MappedSignature> mapped = std::nullopt;
  bool chosen = true;  // False if `method` is a placeholder, because the model has no default.
  std::shared_ptr<const TextInput> text = nullptr;
};

struct Model::Loaded {
  std::unique_ptr<Backend> backend;
  int threads;
  c10::Device device = at::kCPU;                      // Where torch computes.
  std::vector<std::shared_ptr<const Entry>> entries;  // One per method.
};

struct Model::State {
  explicit State(std::unique_ptr<Instance> start) : instance(std::move(start)) {}

  std::mutex mutex;  // Taken only for a stateful model; otherwise `instance` never changes.
  std::unique_ptr<Instance> instance;
};

namespace {

// Whether the spec is a list or dict of tensors whose members the signature does not know.
bool is_open(const ValueSpec& spec) { return spec.type != "Tensor" && !spec.shape; }

}  // namespace

Model::Model(std::shared_ptr<const Loaded> loaded, std::shared_ptr<const Entry> entry,
             std::shared_ptr<State> state)
    : loaded_(std::move(loaded)), entry_(std::move(entry)), state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& path, const LoadOptions& options) {
  for (const auto& library : options.op_libraries) load_op_library(library);
  try {
    cpu_capability();  // A wrong JITNEY_CPU fails here rather than in a call.
    const c10::InferenceMode ordinary_tensors(false);
    const auto loaded = std::make_shared<Loaded>();
    auto [backend, method, threads] = open_model(path, options);
    loaded->backend = std::move(backend);
    loaded->threads = threads;
    const ModelInfo& info = loaded->backend->info();
    // The other formats take their inputs on the host, and manage their own CUDA streams.
    if (info.format == "torchscript" || info.format == "aotinductor") {
      loaded->device = usable_device(options.device);
    }
    const std::vector<std::string>& names = info.methods;
    for (size_t i = 0; i < names.size(); ++i) {
      auto [signature, example] = loaded->backend->declared(i);
      loaded->entries.push_back(
          std::make_shared<Entry>(Entry{i, std::move(signature), std::move(example)}));
    }
    const Model first(loaded, loaded->entries.front(),
                      std::make_shared<State>(loaded->backend->instantiate()));
    DeviceTransfer::synchronize(loaded->device);
    if (!method.empty()) return first.method(method);
    if (std::ranges::count(names, "forward") > 0) return first.method("forward");
    const auto entry = std::make_shared<Entry>(*first.entry_);
    entry->chosen = names.size() == 1;
    return {loaded, entry, first.state_};
  } catch (const std::exception& error) {
    fail<LoadError>("cannot load '", path.string(), "': ", message_of(error));
  }
}

c10::IValue Model::call(std::vector<c10::IValue> arguments, NamedValues keywords) const {
  require_chosen_method();
  arguments = bind_arguments(schema(), std::move(arguments), std::move(keywords));
  if (entry_->text) return entry_->text->call(arguments);
  const NamedValues inputs = flatten_arguments(schema(), arguments);
  check_inputs(entry_->signature.inputs, inputs, loaded_->backend->ties_dimensions());

  std::unique_lock lock(state_->mutex, std::defer_lock);
  if (loaded_->backend->separates_streams()) lock.lock();
  const ThreadShare threads(loaded_->threads);
  try {
    const DeviceTransfer transfer(loaded_->device, lock.owns_lock(), inputs);
    transfer.upload(arguments);
    return transfer.download(state_->instance->call(entry_->method, std::move(arguments)));
  } catch (const std::exception& error) {
    throw_unless_caused_by_inputs(error);
    const std::string given = join(
        inputs, [](const NamedValue& input) { return input.name + ": " + describe(input.value); });
    fail<InputError>(schema().name(), "(", given, ") failed: ", error.what());
  }
}

NamedValues Model::infer(NamedValues inputs) const {
  return outputs_of(call_flat(std::move(inputs)));
}

c10::IValue Model::call_flat(NamedValues inputs) const {
  return call(arguments_of(std::move(inputs)));
}

std::vector<c10::IValue> Model::arguments_of(NamedValues inputs) const {
  require_chosen_method();
  if (entry_->mapped) inputs = entry_->mapped->map_inputs(std::move(inputs));
  return assemble_arguments(schema(), std::move(inputs));
}

NamedValues Model::outputs_of(const c10::IValue& result) const {
  NamedValues outputs = loaded_->backend->name_outputs(result);
  return entry_->mapped ? entry_->mapped->map_outputs(outputs) : outputs;
}

std::vector<at::Tensor> Model::run(std::vector<at::Tensor> inputs) const {
  const std::vector<ValueSpec>& specs = signature().inputs;
  // A trailing list of unknown length takes all the tensors that are left.
  const bool variadic = !specs.empty() && specs.back().type == "List[Tensor]";
  if (inputs.size() > specs.size() && !variadic) {
    fail<InputError>("there are ", inputs.size(),
                     " inputs, and the model takes: ", join_names(specs));
  }
  NamedValues named;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const size_t index = std::min(i, specs.size() - 1);
    const ValueSpec& spec = specs[index];
    const bool member = variadic && index + 1 == specs.size();
    if (is_open(spec) && !member) {
      fail<InputError>("input '", spec.name, "' is a ", spec.type, "; use call() or infer()");
    }
    named.push_back(
        {member ? FlatName(spec.name).index(i - index).text() : spec.name, std::move(inputs[i])});
  }
  std::vector<at::Tensor> outputs;
  for (const NamedValue& output : infer(std::move(named))) {
    const c10::IValue array = to_array(output.value);
    if (!array.isTensor()) fail<Error>("output '", output.name, "' is text; use call() or infer()");
    outputs.push_back(array.toTensor());
  }
  return outputs;
}

NamedValues Model::name_inputs(std::vector<c10::IValue> arguments, NamedValues keywords) const {
  return flatten_arguments(schema(),
                           bind_arguments(schema(), std::move(arguments), std::move(keywords)));
}

NamedValues Model::name_outputs(const c10::IValue& result) { return flatten_result(result); }

const Signature& Model::signature() const {
  return entry_->mapped ? entry_->mapped->signature : entry_->signature;
}

const c10::FunctionSchema& Model::schema() const {
  return entry_->text ? TextInput::schema() : loaded_->backend->schema(entry_->method);
}

const ModelInfo& Model::info() const { return loaded_->backend->info(); }

NamedValues Model::parameters() const { return loaded_->backend->parameters(); }

NamedValues Model::example() const {
  NamedValues copy = entry_->example;
  for (NamedValue& input : copy) input.value = input.value.deepcopy();
  return copy;
}

Model Model::method(const std::string& name) const {
  const std::vector<std::string>& names = info().methods;
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    fail<InputError>("there is no method '", name, "'; the methods are: ", c10::Join(", ", names));
  }
  const auto index = static_cast<size_t>(found - names.begin());
  return {loaded_, index == entry_->method && entry_->chosen ? entry_ : loaded_->entries[index],
          state_};
}

void Model::require_chosen_method() const {
  if (entry_->chosen) return;
  fail<InputError>(
      "the model has no forward(); choose a method with --method (method= in Python "
      "and C++): ",
      c10::Join(", ", info().methods));
}

Model Model::with_signature(Signature signature, NamedValues example) const {
  require_chosen_method();
  const auto entry =
      std::make_shared<Entry>(Entry{entry_->method, std::move(signature), std::move(example)});
  entry->text = entry_->text;
  return {loaded_, entry, state_};
}

Model Model::with_name_mapping(Signature signature, std::vector<NameMapping> inputs,
                               std::vector<NameMapping> outputs) const {
  require_chosen_method();
  const auto shaped = [](const std::vector<ValueSpec>& specs,
                         const std::vector<NameMapping>& mappings) {
    return specs.size() == mappings.size() &&
           std::ranges::all_of(specs, [](const auto& spec) { return spec.shape.has_value(); });
  };
  if (!shaped(signature.inputs, inputs) || !shaped(signature.outputs, outputs)) {
    fail<Error>("each input and output needs a shape and a mapping");
  }
  MappedSignature mapped{std::move(signature), std::move(inputs), std::move(outputs)};
  const auto entry =
      std::make_shared<Entry>(Entry{entry_->method, entry_->signature, {}, std::move(mapped)});
  entry->text = entry_->text;
  return {loaded_, entry, state_};
}

std::string_view Model::stored_tokenizer() const {
  const StoredText* stored = loaded_->backend->stored_text();
  if (stored == nullptr || schema().name() != "forward") return {};
  return stored->tokenizer;
}

Model Model::with_tokenizer(std::shared_ptr<const Tokenizer> tokenizer) const {
  if (stored_tokenizer().empty()) {
    fail<Error>("the file stores no tokenizer; add one with jitney prepare --tokenizer");
  }
  const auto text = std::make_shared<const TextInput>(
      without_tokenizer(), loaded_->backend->stored_text()->settings, std::move(tokenizer));
  const NamedValues example{{"text", c10::List<std::string>({"An example."})}};
  const auto entry = std::make_shared<Entry>(Entry{entry_->method, text->signature(), example});
  entry->text = text;
  return {loaded_, entry, state_};
}

Model Model::without_tokenizer() const { return entry_->text ? entry_->text->model() : *this; }

const TextInput* Model::text_input() const { return entry_->text.get(); }

Stream Model::stream() const {
  if (!loaded_->backend->separates_streams()) return Stream(*this);
  return Stream({loaded_, entry_, std::make_shared<State>(loaded_->backend->instantiate())});
}

Model Model::clone() const {
  if (!loaded_->backend->separates_streams()) return *this;
  const std::scoped_lock lock(state_->mutex);
  return {loaded_, entry_, std::make_shared<State>(state_->instance->clone())};
}

Model Model::perturbed() const {
  return {loaded_, entry_, std::make_shared<State>(loaded_->backend->instantiate_perturbed())};
}

void Model::reset() const {
  if (!stateful()) return;
  auto fresh = loaded_->backend->instantiate();
  const std::scoped_lock lock(state_->mutex);
  state_->instance.swap(fresh);
}

std::vector<c10::IValue> Model::state() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->instance->state();
}

void Model::set_state(const std::vector<c10::IValue>& values) const {
  const std::scoped_lock lock(state_->mutex);
  if (const size_t count = state_->instance->state().size(); values.size() != count) {
    fail<Error>("the state has ", count, " values, and ", values.size(), " were given");
  }
  state_->instance->set_state(values);
}

}  // namespace jitney
