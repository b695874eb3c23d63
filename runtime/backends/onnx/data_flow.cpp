#include "runtime/backends/onnx/data_flow.h"

#include <algorithm>

#include "jitney/error.h"
#include "runtime/backends/onnx/refusals.h"
#include "runtime/common/text.h"

namespace jitney::onnx {
namespace {

// The names of the values that are computed from the inputs' values.
using DataNames = std::set<std::string_view>;
// For each input or output of a node or graph, whether it is such a value.
using IsData = std::vector<bool>;

// Inputs `first` to `last` of an operator choose a path, or the size of a result.
struct ControlInputs {
  std::string_view op_type;
  size_t first, last;
};
constexpr ControlInputs kControlInputs[] = {{"If", 0, 0},
                                            {"Loop", 0, 1},
                                            {"NonZero", 0, 0},
                                            {"Unique", 0, 0},
                                            {"ConstantOfShape", 0, 0},
                                            {"Compress", 1, 1},
                                            {"Expand", 1, 1},
                                            {"OneHot", 1, 1},
                                            {"Pad", 1, 1},
                                            {"Reshape", 1, 1},
                                            {"SequenceAt", 1, 1},
                                            {"Resize", 1, 4},
                                            {"Slice", 1, 4},
                                            {"Split", 1, 4},
                                            {"SplitToSequence", 1, 4},
                                            {"Tile", 1, 4},
                                            {"TopK", 1, 4},
                                            {"Range", 0, 2},
                                            {"NonMaxSuppression", 0, 4}};

constexpr int kMaxNesting = 200;  // Of subgraphs and function calls, which recurse here.

bool any(const IsData& flags, size_t first = 0, size_t last = SIZE_MAX) {
  for (size_t i = first; i < flags.size() && i <= last; ++i) {
    if (flags[i]) return true;
  }
  return false;
}

// Forward taint analysis: propagates "is data" from a graph's inputs to its outputs.
class DataFlow {
 public:
  explicit DataFlow(const ModelFile& file) : file_(file) {}

  // `data` holds the enclosing graphs' values, which a subgraph may capture.
  IsData through_graph(const Graph& graph, const IsData& inputs, DataNames data) {
    if (++nesting_ > kMaxNesting) {
      fail<LoadError>("its functions are recursive, or nested over ", kMaxNesting,
                      " deep; inline them with onnx.inliner");
    }
    for (size_t i = 0; i < std::min(inputs.size(), graph.inputs.size()); ++i) {
      if (inputs[i]) data.insert(graph.inputs[i].name);
    }
    for (const Node& node : graph.nodes) {
      if (!branch_.empty()) break;
      if (node.name.starts_with(kRefusalPrefix) && node.name.ends_with(kPerElementSuffix)) continue;
      const IsData outputs = through_node(node, data);
      for (size_t i = 0; i < std::min(outputs.size(), node.outputs.size()); ++i) {
        if (outputs[i] && !node.outputs[i].empty()) data.insert(node.outputs[i]);
      }
    }
    --nesting_;
    IsData outputs;
    for (const ValueInfo& output : graph.outputs) outputs.push_back(data.contains(output.name));
    return outputs;
  }

  [[nodiscard]] const std::string& branch() const { return branch_; }

 private:
  void found(const Node& node) {
    if (branch_.empty()) branch_ = "onnx::" + node.op_type;
  }

  IsData through_node(const Node& node, const DataNames& data) {
    IsData inputs;
    for (const std::string& name : node.inputs) inputs.push_back(data.contains(name));
    const std::string_view op = node.op_type;
    const auto* control = std::ranges::find(kControlInputs, op, &ControlInputs::op_type);
    if (control != std::end(kControlInputs) && any(inputs, control->first, control->last)) {
      found(node);
    }
    if (op == "If" && !node.subgraphs.empty()) return through_if(node, data);
    if (op == "Loop" && !node.subgraphs.empty()) return through_loop(node, inputs, data);

    bool reads_data = any(inputs, 0, op == "CastLike" ? 0 : SIZE_MAX);
    for (const Graph& body : node.subgraphs) {
      reads_data |= any(through_graph(body, IsData(body.inputs.size(), true), data));
    }
    const auto function = file_.functions.find({node.domain, node.op_type, node.overload});
    if (function != file_.functions.end()) {
      IsData outputs = through_graph(function->second, inputs, {});
      if (node.subgraphs.empty()) return outputs;
    }
    const bool reads_only_sizes = op == "Shape" || op == "Size" || op == "SequenceLength";
    IsData outputs(node.outputs.size(), reads_data && !reads_only_sizes);
    return outputs;
  }

  IsData through_if(const Node& node, const DataNames& data) {
    IsData outputs(node.outputs.size());
    for (const Graph& side : node.subgraphs) {
      const IsData results = through_graph(side, {}, data);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = outputs[i] || any(results, i, i);
    }
    return outputs;
  }

  // The body takes (iteration, condition, carried...) and returns (condition, carried...,
  // scans...). What one iteration computes from data is data in the next, so this iterates to a
  // fixed point.
  IsData through_loop(const Node& node, IsData inputs, const DataNames& data) {
    IsData results;
    for (IsData before; results.empty() || inputs != before;) {
      before = inputs;
      results = through_graph(node.subgraphs.front(), inputs, data);
      if (results.empty() || results.front()) {
        found(node);
        return {};
      }
      for (size_t i = 2; i < inputs.size(); ++i)
        inputs[i] = inputs[i] || any(results, i - 1, i - 1);
    }
    IsData outputs(results.begin() + 1, results.end());
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i] = outputs[i] || any(inputs, i + 2, i + 2);
    return outputs;
  }

  const ModelFile& file_;
  std::string branch_;
  int nesting_ = 0;
};

}  // namespace

std::string find_data_branch(const ModelFile& file, std::set<std::string_view> data) {
  DataFlow flow(file);
  flow.through_graph(file.graph, {}, std::move(data));
  return flow.branch();
}

}  // namespace jitney::onnx
