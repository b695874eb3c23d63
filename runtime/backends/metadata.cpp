#include "runtime/backends/metadata.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <cstring>

#include "jitney/error.h"
#include "jitney/loading.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"

namespace jitney {
namespace {

constexpr int64_t kMetadataVersion = 1;
constexpr const char* kFileName = "jitney.json";
constexpr int64_t kTextVersion = 1;
constexpr int64_t kMaxStoredTokens = int64_t{1} << 24;

at::ScalarType dtype_of(const json::value& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(text_of(name));
  if (found == dtypes.end()) fail<std::invalid_argument>("unknown dtype ", json::serialize(name));
  return found->second;
}

json::array write_specs(const std::vector<ValueSpec>& specs) {
  json::array all;
  for (const ValueSpec& spec : specs) {
    json::object entry{{"name", spec.name}, {"type", spec.type}, {"optional", spec.optional}};
    if (spec.dtype) entry["dtype"] = dtype_name(*spec.dtype);
    if (spec.shape) {
      json::array& shape = entry["shape"].emplace_array();
      for (const Dim& dim : *spec.shape) {
        shape.push_back(dim.size ? json::value(*dim.size) : json::value(dim.name));
      }
    }
    if (!spec.labels.empty()) entry["labels"] = json::value_from(spec.labels);
    all.push_back(std::move(entry));
  }
  return all;
}

std::vector<ValueSpec> read_specs(const json::value& all) {
  std::vector<ValueSpec> specs;
  for (const json::value& entry : all.as_array()) {
    ValueSpec& spec = specs.emplace_back();
    spec.name = text_of(entry.at("name"));
    spec.type = text_of(entry.at("type"));
    spec.optional = entry.at("optional").as_bool();
    if (const auto* dtype = entry.as_object().if_contains("dtype")) spec.dtype = dtype_of(*dtype);
    if (const auto* labels = entry.as_object().if_contains("labels")) {
      spec.labels = json::value_to<std::vector<std::string>>(*labels);
    }
    if (const auto* shape = entry.as_object().if_contains("shape")) {
      spec.shape.emplace();
      for (const json::value& dim : shape->as_array()) {
        spec.shape->push_back(dim.is_string() ? Dim{{}, text_of(dim)} : Dim{dim.as_int64(), ""});
      }
    }
  }
  return specs;
}

}  // namespace

c10::IValue read_stored_value(const json::value& entry, const ReadExtraFile& read) {
  if (const auto* texts = entry.as_object().if_contains("text")) {
    c10::List<std::string> list;
    for (const json::value& text : texts->as_array()) list.push_back(text_of(text));
    return list;
  }
  const auto shape = json::value_to<std::vector<int64_t>>(entry.at("shape"));
  const at::ScalarType dtype = dtype_of(entry.at("dtype"));
  if (!entry.as_object().contains("file")) return at::empty(shape, at::dtype(dtype)).zero_();
  const auto bytes = read(text_of(entry.at("file")));
  uint64_t count = 0;
  if (!bytes || c10::safe_multiplies_u64(shape, &count) || count > bytes->size() ||
      count * c10::elementSize(dtype) != bytes->size()) {
    fail<std::invalid_argument>(text_of(entry.at("file")), " is missing or of the wrong size");
  }
  const at::Tensor tensor = at::empty(shape, at::dtype(dtype));
  if (count > 0) std::memcpy(tensor.mutable_data_ptr(), bytes->data(), bytes->size());
  return tensor;
}

std::map<std::string, std::string> extra_files(const std::string& method,
                                               const Signature& signature,
                                               const NamedValues& example) {
  std::map<std::string, std::string> files;
  json::array entries;
  for (const auto& [name, value] : example) {
    json::object entry{{"name", name}};
    const c10::IValue array = to_array(value);
    if (array.isTensor()) {
      const at::Tensor dense = array.toTensor().cpu().resolve_conj().contiguous();
      const std::string file = c10::str("jitney_", method, "_", entries.size(), ".bin");
      files[file].assign(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
      entry["dtype"] = dtype_name(dense.scalar_type());
      entry["shape"] = json::array(dense.sizes().begin(), dense.sizes().end());
      entry["file"] = file;
    } else {
      json::array& texts = entry["text"].emplace_array();
      for (const c10::IValue& text : array.toListRef()) texts.emplace_back(text.toStringRef());
    }
    entries.push_back(std::move(entry));
  }
  json::object root{{"version", kMetadataVersion}};
  root["methods"].emplace_object()[method] =
      json::object{{"inputs", write_specs(signature.inputs)},
                   {"outputs", write_specs(signature.outputs)},
                   {"example", std::move(entries)}};
  files[kFileName] = json::serialize(root);
  return files;
}

std::optional<StoredText> read_stored_text(const ReadExtraFile& read) {
  const auto text = read("jitney_text.json");
  if (!text) return std::nullopt;
  try {
    const json::value root = parse_json(*text);
    if (const int64_t version = root.at("version").as_int64(); version != kTextVersion) {
      fail<LoadError>("its text settings have format version ", version,
                      ", and this jitney reads version ", kTextVersion, "; upgrade jitney");
    }
    StoredText stored;
    stored.settings.max_tokens = root.at("max_tokens").as_int64();
    stored.settings.truncate = root.at("truncate").as_bool();
    stored.settings.prompt = text_of(root.at("prompt"));
    stored.tokenizer = read("jitney_tokenizer.json").value_or("");
    if (stored.tokenizer.empty()) throw std::invalid_argument("the tokenizer is missing");
    if (stored.settings.max_tokens < 1 || stored.settings.max_tokens > kMaxStoredTokens) {
      throw std::invalid_argument("max_tokens is out of range");
    }
    return stored;
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    fail<LoadError>("its text settings are damaged (", without_location(message_of(error)),
                    "); make the file again with jitney prepare");
  }
}

std::map<std::string, StoredMethod> read_metadata(const ReadExtraFile& read) {
  const auto text = read(kFileName);
  if (!text) return {};
  try {
    const json::value root = parse_json(*text);
    if (const int64_t version = root.at("version").as_int64(); version != kMetadataVersion) {
      fail<LoadError>("its signature has format version ", version,
                      ", and this jitney reads version ", kMetadataVersion, "; upgrade jitney");
    }
    std::map<std::string, StoredMethod> methods;
    for (const auto& [name, stored] : root.at("methods").as_object()) {
      StoredMethod& method = methods[name];
      method.signature = {read_specs(stored.at("inputs")), read_specs(stored.at("outputs"))};
      for (const json::value& entry : stored.at("example").as_array()) {
        method.example.push_back({text_of(entry.at("name")), read_stored_value(entry, read)});
      }
    }
    return methods;
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    fail<LoadError>("its stored signature is damaged (", without_location(message_of(error)),
                    "); save the model again with jitney.save");
  }
}

}  // namespace jitney
