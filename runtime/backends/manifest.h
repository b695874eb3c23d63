// The JSON files that describe the folders of `jitney optimize` and `jitney split`.
// docs/tuning.md and docs/scaling.md have the formats. Python binds these functions.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "jitney/ops.h"

namespace boost::json {
class value;
}

namespace jitney {

constexpr std::string_view kOptimizedManifest = "optimized.json";
constexpr std::string_view kSplitManifest = "split.json";
constexpr int64_t kManifestVersion = 1;

// The name of the folder's manifest. std::nullopt for a file, or for a folder without one.
JITNEY_API std::optional<std::string_view> manifest_in(const std::filesystem::path& folder);

// Parses a manifest, checks its size and version, and passes it to `use`. Throws LoadError, and
// reports any exception from `use` as damage to the manifest.
void read_manifest(const std::filesystem::path& folder, std::string_view name,
                   const std::function<void(const boost::json::value&)>& use);

// The same, for callers that have another JSON parser.
JITNEY_API void read_manifest_text(const std::filesystem::path& folder, std::string_view name,
                                   const std::function<void(const std::string&)>& use);

// The path of a file that a manifest names. Throws std::invalid_argument if it is outside `folder`.
std::filesystem::path file_in(const std::filesystem::path& folder, const boost::json::value& name);

}  // namespace jitney
