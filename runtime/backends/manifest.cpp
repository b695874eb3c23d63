#include "runtime/backends/manifest.h"

#include "jitney/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

constexpr uintmax_t kMaxManifestBytes = 64 << 20;  // A split model's manifest holds its example.

}  // namespace

std::optional<std::string_view> manifest_in(const std::filesystem::path& folder) {
  for (const std::string_view name : {kOptimizedManifest, kSplitManifest}) {
    if (std::error_code ignored; std::filesystem::is_regular_file(folder / name, ignored)) {
      return name;
    }
  }
  return std::nullopt;
}

void read_manifest(const std::filesystem::path& folder, std::string_view name,
                   const std::function<void(const json::value&)>& use) {
  const std::filesystem::path path = folder / name;
  try {
    const json::value manifest = parse_json(read_file(path, kMaxManifestBytes));
    if (const int64_t version = manifest.at("version").as_int64(); version > kManifestVersion) {
      fail<LoadError>("'", path.string(), "' has version ", version,
                      ", and jitney " JITNEY_VERSION " reads up to ", kManifestVersion,
                      "; upgrade jitney");
    }
    use(manifest);
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    fail<LoadError>("'", path.string(), "' is damaged (", without_location(error.what()),
                    "); run jitney ", name == kSplitManifest ? "split" : "optimize", " again");
  }
}

void read_manifest_text(const std::filesystem::path& folder, std::string_view name,
                        const std::function<void(const std::string&)>& use) {
  read_manifest(folder, name, [&](const json::value& manifest) { use(json::serialize(manifest)); });
}

std::filesystem::path file_in(const std::filesystem::path& folder, const json::value& name) {
  const std::filesystem::path file = text_of(name);
  if (file != file.filename()) throw std::invalid_argument("it names a file outside the folder");
  return folder / file;
}

}  // namespace jitney
