#include "runtime/engine/passes/passes.h"

#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace jitney::engine {

int64_t cache_floats_of(int64_t threads) {
  // The rest of L2 is for weights. Some virtual machines do not report its size.
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10) * 5 / 8;
  return threads * bytes / int64_t{sizeof(float)};
}

void optimize(Graph& graph, int64_t cache_floats) {
  struct Rule {
    std::string_view name;
    void (*apply)(Graph&, Node&);
  };
  static constexpr Rule kRules[] = {
      {"fold_padding", fold_padding},         {"match_attention", match_attention},
      {"match_activation", match_activation}, {"fuse_epilogue", fuse_epilogue},
      {"merge_shuffles", merge_shuffles},     {"fuse_elementwise", fuse_elementwise}};
  const char* setting = std::getenv("JITNEY_SKIP_RULES");
  const std::string_view skipped = setting == nullptr ? "" : setting;
  graph.remove_dead_nodes();
  for (const Rule& rule : kRules) {
    if (skipped.find(rule.name) != std::string_view::npos) continue;
    graph.rewrite([&](Node& node) { rule.apply(graph, node); });
  }
  if (skipped.find("tile_chains") == std::string_view::npos) tile_chains(graph, cache_floats);
}

}  // namespace jitney::engine
