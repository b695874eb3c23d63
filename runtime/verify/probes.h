// The calls that a converted model is checked on, all made from one example.
#pragma once

#include <set>

#include "runtime/verify/inputs.h"

namespace jitney::verify {

// Calls that follow one another, from the saved state.
struct Probe {
  std::string label;  // Human-readable, and unique among the probes of one example.
  std::vector<NamedValues> calls;
  // The free dimensions that have another size than in the example.
  std::set<std::string> resizes = {};
  // Whether it differs from the example in its tensors' values alone.
  bool same_form = false;
};

// Each free dimension and its name, in the signature's order.
using FreeAxes = std::vector<std::pair<Axis, std::string>>;

struct ProbeOptions {
  FreeAxes free;
  // Numbers that the model compares sizes, scalars or data with. Probes fall on both sides.
  std::vector<double> thresholds;
  // If true, each probe repeats its call, and one long run of calls is added.
  bool stateful = false;
  // Adds a probe with one NaN for each input of floats.
  bool nan = false;
};

// The example itself, then other sizes, other scalars and other values.
JITNEY_API std::vector<Probe> make_probes(const NamedValues& example, const ProbeOptions& options);

// A size may have to follow a number, as a chunk's length follows its sample rate. Each of these
// probes doubles or halves an integer input, and one free dimension with it.
JITNEY_API std::vector<Probe> proportional_probes(const NamedValues& example, const FreeAxes& free);

}  // namespace jitney::verify
