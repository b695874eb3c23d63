#include "runtime/engine/standalone/runner.h"

#include <bit>
#include <cstring>

#include "runtime/engine/passes/passes.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/tracer.h"

namespace jitney::engine::standalone {
namespace {

constexpr size_t kMaxForms = 32, kMaxPiecesPerCall = 4096,
                 kMaxPiecesPerForm = 4 * kMaxPiecesPerCall;
constexpr const char* kOverMemoryLimit = "it needs more memory than the stream's limit";

int64_t bits_at(const void* data, DType dtype) {
  int64_t bits = 0;
  std::memcpy(&bits, data, element_bytes(dtype));
  return bits;
}

std::string describe_port(const Port& port) {
  std::string text = describe(port.dtype, {});
  text.pop_back();
  for (size_t i = 0; i < port.dimensions.size(); ++i) {
    const int64_t size = port.sizes.value_or(Dims())[static_cast<int>(i)];
    text.append(i > 0 ? ", " : "").append(size < 0 ? port.dimensions[i] : std::to_string(size));
  }
  return text + ']';
}

void check_signature(std::span<const Port> ports, std::span<const InputTensor> inputs) {
  std::map<std::string_view, int64_t> free;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    const Dims& sizes = inputs[i].sizes;
    std::string tie;
    bool fits =
        inputs[i].dtype == port.dtype && std::cmp_equal(sizes.size(), port.dimensions.size());
    for (int axis = 0; fits && axis < sizes.size(); ++axis) {
      const int64_t fixed = port.sizes.value_or(Dims())[axis];
      const int64_t expected =
          fixed >= 0 ? fixed : free.try_emplace(port.dimensions[axis], sizes[axis]).first->second;
      fits = sizes[axis] == expected;
      if (!fits && fixed < 0)
        tie = ", where " + port.dimensions[axis] + " is " + std::to_string(expected);
    }
    if (fits) continue;
    throw Failure(JITNEY_BAD_ARGUMENT, "input '" + port.name + "' is " +
                                           describe(inputs[i].dtype, sizes) + ", expected " +
                                           describe_port(port) + tie);
  }
}

}  // namespace

bool Runner::run(std::span<const InputTensor> inputs, const void* state, Destination& destination,
                 const cpu::Executor& executor, const std::stop_token& stop) {
  if (inputs.size() != model_->inputs.size()) {
    throw Failure(JITNEY_BAD_ARGUMENT, "the model takes " + std::to_string(model_->inputs.size()) +
                                           " inputs, and got " + std::to_string(inputs.size()));
  }
  const Call call{inputs, state, executor, stop};
  const cpu::ScratchCache::Use reuse(scratch_);
  try {
    Form& form = form_of(call);
    const Piece* last = follow(form, call);
    return run_last_piece(last != nullptr ? *last : *record(form, call), call, destination);
  } catch (const Refusal& refusal) {
    throw Failure(JITNEY_REFUSED, std::string("the call is refused, since ") + refusal.reason);
  }
}

Runner::Form& Runner::form_of(const Call& call) {
  key_.assign(1, static_cast<int64_t>(std::bit_floor<uint64_t>(call.executor.threads)));
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const auto& [dtype, sizes, data] = call.inputs[i];
    const bool is_number =
        model_->inputs[i].is_number && sizes.empty() && dtype == model_->inputs[i].dtype;
    key_.insert(key_.end(),
                {static_cast<int64_t>(dtype), sizes.size(), is_number ? bits_at(data, dtype) : 0});
    key_.insert(key_.end(), sizes.begin(), sizes.end());
  }
  const std::span<const int64_t> words = StateLayout::words_in(call.state);
  key_.insert(key_.end(), words.begin(), words.end());
  if (const auto found = std::ranges::find(forms_, key_, &Form::key); found != forms_.end()) {
    forms_.splice(forms_.begin(), forms_, found);
    return *found;
  }
  check_signature(model_->inputs, call.inputs);
  Graph graph;
  const StateLayout layout(StateLayout::values_of(words, [&](DType dtype, const Dims& sizes) {
    return graph.add(op::Input{}, {}, sizes, dtype);
  }));
  if (forms_.size() >= kMaxForms) forms_.pop_back();
  return forms_.emplace_front(Form{key_, layout.offsets, {}});
}

void Runner::load_registers(const Form& form, const Call& call) {
  registers_.clear();
  register_bytes_ = 0;
  for (const InputTensor& input : call.inputs) registers_.push_back(input.data);
  for (const int64_t offset : form.state_offsets) {
    registers_.push_back(static_cast<const char*>(call.state) + offset);
  }
}

const Runner::Piece* Runner::follow(const Form& form, const Call& call) {
  if (form.pieces.empty()) return nullptr;
  load_registers(form, call);
  const Piece* piece = &form.pieces.front();
  while (!piece->state) {
    const auto next = piece->next.find(run_inner_piece(*piece, call));
    if (next == piece->next.end()) return nullptr;
    piece = next->second;
  }
  return piece;
}

const Runner::Piece* Runner::record(Form& form, const Call& call) {
  const std::scoped_lock lock(model_->compilation);
  ++traces_;
  if (form.pieces.size() > kMaxPiecesPerForm) form.pieces.clear();
  load_registers(form, call);
  // Tracing is deterministic, so the pieces of a known beginning serve again.
  Piece* previous = nullptr;
  Piece* known = form.pieces.empty() ? nullptr : &form.pieces.front();
  int64_t bits = 0;
  size_t count = 0;
  const auto link = [&](Piece piece) {
    Piece* added = &form.pieces.emplace_back(std::move(piece));
    if (previous != nullptr) previous->next[bits] = added;
    return added;
  };
  Tracer tracer(*model_, max_bytes, [&](Graph& graph) {
    require(++count < kMaxPiecesPerCall, "it reads over 4,096 numbers from tensors");
    if (known == nullptr) {
      Piece piece;
      for (const Node* node : graph.outputs) piece.results.push_back({node->dtype, node->sizes});
      compile(piece, graph, call);
      known = link(std::move(piece));
    }
    previous = known;
    bits = run_inner_piece(*previous, call);
    known = previous->next.contains(bits) ? previous->next[bits] : nullptr;
    return static_cast<const void*>(results_.front());
  });

  std::vector<Value> inputs;
  for (const auto& [dtype, sizes, data] : call.inputs) {
    const Value node = tracer.add_register(dtype, sizes);
    inputs.push_back(model_->inputs[inputs.size()].is_number ? read_element(dtype, data) : node);
  }
  std::vector<Value> state = StateLayout::values_of(
      StateLayout::words_in(call.state),
      [&](DType dtype, const Dims& sizes) { return tracer.add_register(dtype, sizes); });
  const Tracer::Result result = tracer.trace(std::move(inputs), std::move(state));

  Piece last;
  last.state.emplace(result.state);
  for (const std::vector<Value>* values : {&result.outputs, &result.state}) {
    for (const Value& value : *values) {
      for_each_tensor(value, [&](const Value& x) {
        last.results.push_back({Arguments::dtype_of(x), Arguments::sizes_of(x)});
        if (last.results.back().sizes.product() > 0)
          tracer.graph().outputs.push_back(std::get<Node*>(x));
      });
    }
  }
  require(last.state->bytes <= max_bytes, kOverMemoryLimit);
  compile(last, tracer.graph(), call);
  for (const auto& [name, tensor] : model_->container.tensors) tensor->free_if_packed();
  return link(std::move(last));
}

void Runner::compile(Piece& piece, Graph& graph, const Call& call) const {
  graph.remove_dead_nodes();
  for (const Node* node : graph.nodes()) {
    require(node->is<op::Expand>() || bytes_of(node->dtype, node->sizes) <= max_bytes,
            kOverMemoryLimit);
  }
  if (graph.outputs.empty()) return;
  optimize(graph, cache_floats_of(key_.front()));
  piece.plan.emplace(graph, cpu::active_isa(), model_->products);
  require(piece.plan->arena_bytes(call.executor.threads) <= max_bytes, kOverMemoryLimit);
}

int64_t Runner::run_inner_piece(const Piece& piece, const Call& call) {
  results_.clear();
  for (const auto& [dtype, sizes] : piece.results) {
    const int64_t bytes = bytes_of(dtype, sizes);
    require((register_bytes_ += bytes) <= max_bytes, kOverMemoryLimit);
    if (buffers_.size() <= registers_.size()) buffers_.resize(registers_.size() + 1);
    std::unique_ptr<FloatBuffer>& buffer = buffers_[registers_.size()];
    const int64_t floats = bytes / int64_t{sizeof(float)} + 1;
    if (!buffer || buffer->size() < floats) buffer = std::make_unique<FloatBuffer>(floats);
    registers_.push_back(results_.emplace_back(buffer->data()));
  }
  run_plan(piece, call);
  return bits_at(results_.front(), piece.results.front().dtype);
}

bool Runner::run_last_piece(const Piece& piece, const Call& call, Destination& destination) {
  const StateLayout& layout = *piece.state;  // NOLINT(bugprone-unchecked-optional-access)
  const size_t outputs = model_->outputs.size();
  auto* state = static_cast<char*>(destination.next_state(layout.bytes));
  results_.clear();
  for (size_t i = 0; i < piece.results.size(); ++i) {
    const auto& [dtype, sizes] = piece.results[i];
    void* place =
        i < outputs ? destination.output(i, dtype, sizes) : state + layout.offsets[i - outputs];
    if (sizes.product() > 0) results_.push_back(place);
  }
  if (std::ranges::count(results_, nullptr) > 0) return false;
  std::memcpy(state, layout.words.data(), layout.words.size() * sizeof(int64_t));
  run_plan(piece, call);
  return true;
}

void Runner::run_plan(const Piece& piece, const Call& call) {
  if (!piece.plan || piece.plan->run(registers_, results_, arenas_, call.executor, call.stop))
    return;
  throw Failure(JITNEY_REFUSED,
                "an index or a divisor is out of range, or attention is not finite; check the "
                "inputs' values");
}

}  // namespace jitney::engine::standalone
