// Describes a model that needs a runner. The Python package reads these from users' files.
#pragma once

#include <filesystem>

#include "jitney/model.h"

namespace jitney::serving {

class Instances;

struct EnsembleStep {
  std::string model;
  std::optional<int64_t> version;
  // Each pair has the step model's own name for a tensor, and then the ensemble's.
  std::vector<std::pair<std::string, std::string>> inputs, outputs;
};

// What the server adds to each request of a sequence.
struct SequenceInputs {
  struct Control {
    enum class Kind : uint8_t { start, end, ready, id };
    std::string name;
    Kind kind;
    at::Tensor off, on;  // For an id, these give only the dtype and shape.
    bool is_text = false;
  };
  struct State {
    std::string input, output;
    at::Tensor initial;
  };

  std::vector<Control> controls;
  std::vector<State> states;
  // For users' Python: how many sequences an instance holds at once, and whether each keeps its
  // place in the batch.
  size_t seats = 0;
  bool has_fixed_slots = false;
};

// How to start the processes that run users' Python.
struct Launch {
  std::string model;
  std::vector<std::string> command, environment;
  std::vector<std::string> setups;  // The first message to each instance, as JSON.
  std::chrono::milliseconds start_timeout;
  std::filesystem::path scratch;  // If not empty, a folder that is removed with the processes.
};

struct Blueprint {
  std::string platform;
  Signature signature;  // As clients see it.
  // Exactly one of these three is set.
  std::vector<EnsembleStep> steps;
  std::shared_ptr<Instances> instances;
  std::optional<Model> model;

  std::optional<SequenceInputs> sequences;
  std::vector<std::string> ragged;  // Inputs whose shapes may differ within a batch.
  std::string archive;              // For a TorchServe archive: what its routes tell, as JSON.
};

}  // namespace jitney::serving
