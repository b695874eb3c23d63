// Reads a file's JSON with Boost.JSON. The build renames Boost's namespace in this folder, so that
// a program can link the static library beside its own Boost.
#pragma once

#include <boost/json.hpp>

#include "runtime/engine/standalone/failure.h"

namespace jitney::engine::standalone {

namespace json = boost::json;

// Returns read(the parsed text). A missing member or a wrong type refuses the file.
template <class F>
auto reading_json(std::string_view text, const F& read) {
  try {
    json::monotonic_resource memory;
    json::parse_options options;
    options.max_depth = 256;
    return read(json::parse(text, &memory, options));
  } catch (const boost::system::system_error& error) {
    refuse_file("in its header: " + error.code().message());
  } catch (const std::out_of_range&) {
    refuse_file("its header refers to something that it lacks");
  } catch (const Refusal& refusal) {
    refuse_file(refusal.reason);
  }
}

}  // namespace jitney::engine::standalone
