// Runs calls of a model from cached plans. One thread at a time may use a runner.
#pragma once

#include <list>

#include "ops/kernels/isa/scratch.h"
#include "runtime/engine/plan/plan.h"
#include "runtime/engine/standalone/model.h"
#include "runtime/engine/standalone/state.h"

namespace jitney::engine::standalone {

struct InputTensor {
  DType dtype;
  Dims sizes;
  const void* data;  // Contiguous.
};

// Supplies the memory that a call writes to.
class Destination {
 public:
  virtual ~Destination() = default;
  // Null if there is no room. The call then asks for the other outputs, and computes none.
  virtual void* output(size_t index, DType dtype, const Dims& sizes) = 0;
  virtual void* next_state(int64_t bytes) = 0;
};

class Runner {
 public:
  explicit Runner(std::shared_ptr<const Model> model) : model_(std::move(model)) {}

  // `state` is the model's initial state, or what an earlier call wrote. Returns false if an output
  // had no room. Throws Failure.
  bool run(std::span<const InputTensor> inputs, const void* state, Destination& destination,
           const cpu::Executor& executor, const std::stop_token& stop = {});

  // How many calls have needed a new plan.
  [[nodiscard]] int64_t traces() const { return traces_; }

  void keep_largest_arena() { arenas_.may_shrink = false; }

  int64_t max_bytes = int64_t{16} << 30;

 private:
  struct TensorType {
    DType dtype;
    Dims sizes;
  };
  // One graph of a trace. Its results go to the next registers or, for the last, to the caller.
  struct Piece {
    std::optional<Plan> plan;
    std::vector<TensorType> results;
    std::map<int64_t, Piece*> next;    // By the bits of the first result.
    std::optional<StateLayout> state;  // Set for the last piece.
  };
  // The traces of the calls that have the same sizes, numbers and layout of state.
  struct Form {
    std::vector<int64_t> key;
    std::vector<int64_t> state_offsets;
    std::deque<Piece> pieces;  // All traces begin with the first.
  };
  struct Call {
    std::span<const InputTensor> inputs;
    const void* state;
    const cpu::Executor& executor;
    const std::stop_token& stop;
  };

  Form& form_of(const Call& call);
  void load_registers(const Form& form, const Call& call);
  // Both run the pieces before the last, and return that. `follow` gives null for a new path.
  const Piece* follow(const Form& form, const Call& call);
  const Piece* record(Form& form, const Call& call);
  void compile(Piece& piece, Graph& graph, const Call& call) const;
  int64_t run_inner_piece(const Piece& piece, const Call& call);
  bool run_last_piece(const Piece& piece, const Call& call, Destination& destination);
  void run_plan(const Piece& piece, const Call& call);

  std::shared_ptr<const Model> model_;
  std::list<Form> forms_;  // From the most recently used on.
  int64_t traces_ = 0;
  std::vector<int64_t> key_;
  std::vector<const void*> registers_;
  std::vector<void*> results_;
  std::vector<std::unique_ptr<FloatBuffer>> buffers_;  // For the registers that pieces write.
  int64_t register_bytes_ = 0;
  ArenaPool arenas_;
  cpu::ScratchCache scratch_;
};

}  // namespace jitney::engine::standalone
