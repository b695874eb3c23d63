#include "runtime/backends/torchscript/analysis.h"

#include "jitney/error.h"
#include "runtime/backends/torchscript/constants.h"
#include "runtime/backends/torchscript/data_flow.h"
#include "runtime/common/text.h"

namespace jitney::torchscript {
namespace {

ModuleAnalysis analyze_unchanged(const torch::jit::Module& module,
                                 const std::vector<MethodGraph>& methods) {
  ModuleAnalysis analysis;
  for (const MethodGraph& method : methods) {
    analysis.graphs.push_back(&analysis.eval_graphs.of(*method.graph));
  }
  analysis.effects = find_effects(module, analysis.graphs, analysis.eval_graphs);
  return analysis;
}

}  // namespace

ModuleAnalysis analyze(torch::jit::Module& module, const std::vector<MethodGraph>& methods) {
  ModuleAnalysis analysis = analyze_unchanged(module, methods);
  std::set<const void*> memory = analysis.effects.written_constants;
  memory.merge(analysis.effects.exposed_constants);
  if (memory.empty()) return analysis;
  lift_constants(module, methods, memory);
  analysis = analyze_unchanged(module, methods);
  if (!analysis.effects.written_constants.empty()) {
    fail<LoadError>(
        "a forked or interface call writes to a traced constant, which all streams would share; "
        "register that tensor as a buffer, and trace the module again");
  }
  return analysis;
}

ModelInfo describe_module(const torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                          const ModuleAnalysis& analysis) {
  ModelInfo info;
  info.format = "torchscript";
  info.operators = analysis.eval_graphs.operators();
  info.warnings = analysis.eval_graphs.training_warnings();
  info.state = attribute_paths(module, analysis.effects.written);
  info.weight_bytes = weight_bytes(module, analysis.eval_graphs.constants());
  for (size_t i = 0; i < methods.size(); ++i) {
    info.methods.push_back(methods[i].schema.name());
    if (info.data_branch.empty())
      info.data_branch = find_data_branch(*analysis.graphs[i], analysis.effects.written);
  }
  return info;
}

}  // namespace jitney::torchscript
