#include "runtime/backends/folder.h"

#include <torch/version.h>

#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "jitney/error.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

constexpr const char* kManifest = "optimized.json";
constexpr int64_t kManifestVersion = 1;
constexpr uintmax_t kMaxManifestBytes = 1 << 20;

std::set<std::string> cpu_features() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (!line.starts_with("flags") && !line.starts_with("Features")) continue;
    std::istringstream words(line);
    return {std::istream_iterator<std::string>(words), {}};
  }
  return {};
}

// Native code for another CPU would end the process rather than fail.
std::optional<std::string> unmet(const json::object& needs) {
  if (const json::value* torch = needs.if_contains("torch");
      torch != nullptr && torch->as_string() != TORCH_VERSION) {
    return "it was compiled for torch " + text_of(*torch) + ", and this is " TORCH_VERSION;
  }
  if (const json::value* wanted = needs.if_contains("cpu")) {
    const std::set<std::string> present = cpu_features();
    for (const json::value& feature : wanted->as_array()) {
      if (!present.contains(text_of(feature))) return "this CPU lacks " + text_of(feature);
    }
  }
  return std::nullopt;
}

}  // namespace

bool OptimizedFolder::is_at(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path / kManifest, ignored);
}

OptimizedFolder OptimizedFolder::read(const std::filesystem::path& path) {
  try {
    if (std::filesystem::file_size(path / kManifest) > kMaxManifestBytes) {
      throw std::invalid_argument("it is too large");
    }
    std::ifstream file(path / kManifest);
    const std::string text(std::istreambuf_iterator<char>(file), {});
    // Editors on Windows put a byte-order mark first.
    const json::value manifest = parse_json(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
    if (const int64_t version = manifest.at("version").as_int64(); version > kManifestVersion) {
      fail<LoadError>("its ", kManifest, " has version ", version,
                      ", and jitney " JITNEY_VERSION " reads up to ", kManifestVersion,
                      "; upgrade jitney");
    }
    const auto inside = [&](const json::value& name) {
      const std::filesystem::path own = text_of(name);
      if (own != own.filename()) throw std::invalid_argument("it names a file outside the folder");
      return path / own;
    };
    const json::value& threads = manifest.at("threads");
    const json::value& winner = manifest.at("winner");
    return {.original = inside(manifest.at("original")),
            .winner = inside(winner.at("file")),
            .method = text_of(manifest.at("method")),
            .optimize = winner.at("optimize").as_bool(),
            .threads = threads.is_null() ? INT_MAX : std::max(1, threads.to_number<int>()),
            .objection = unmet(winner.at("needs").as_object())};
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    fail<LoadError>("its ", kManifest, " is damaged (", without_location(error.what()),
                    "); run jitney optimize again");
  }
}

}  // namespace jitney
