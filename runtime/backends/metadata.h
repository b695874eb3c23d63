// The signature, example and tokenizer that jitney stores in a file. docs/models.md and
// docs/text.md have the formats.
#pragma once

#include <functional>

#include "jitney/signature.h"

namespace boost::json {
class value;
}

namespace jitney {

struct StoredMethod {
  Signature signature;
  NamedValues example;
};

struct TextSettings {
  int64_t max_tokens = 0;  // Special tokens count.
  bool truncate = false;   // Unless a call says otherwise.
  std::string prompt;      // Goes before each text.
};

struct StoredText {
  TextSettings settings;
  std::string tokenizer;  // A tokenizer.json.
};

// Returns the content of the extra file with that name, if there is one.
using ReadExtraFile = std::function<std::optional<std::string>(const std::string&)>;

// Returns what is stored for each method, by name. Empty for a file that jitney did not save.
// Throws LoadError.
std::map<std::string, StoredMethod> read_metadata(const ReadExtraFile& read);

// Throws LoadError.
std::optional<StoredText> read_stored_text(const ReadExtraFile& read);

// Reads one stored value. A tensor whose entry names no file is all zeros.
c10::IValue read_stored_value(const boost::json::value& entry, const ReadExtraFile& read);

}  // namespace jitney
