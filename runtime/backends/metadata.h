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

// Gives the extra file of that name, if there is one.
using ReadExtraFile = std::function<std::optional<std::string>(const std::string&)>;

// By method name; empty for a bare file. Throws LoadError.
std::map<std::string, StoredMethod> read_metadata(const ReadExtraFile& read);

// One value of an example. A tensor with no file is all zeros.
c10::IValue read_stored_value(const boost::json::value& entry, const ReadExtraFile& read);

}  // namespace jitney
