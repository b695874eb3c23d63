// The signature and example that jitney.save stores in a file. docs/models.md has the format.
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

// Returns the content of the extra file with that name, if there is one.
using ReadExtraFile = std::function<std::optional<std::string>(const std::string&)>;

// Returns what is stored for each method, by name. Empty for a file that jitney did not save.
// Throws LoadError.
std::map<std::string, StoredMethod> read_metadata(const ReadExtraFile& read);

// Reads one stored value. A tensor whose entry names no file is all zeros.
c10::IValue read_stored_value(const boost::json::value& entry, const ReadExtraFile& read);

}  // namespace jitney
