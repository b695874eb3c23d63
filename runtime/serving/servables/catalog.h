// The models that are served.
#pragma once

#include <map>

#include "runtime/serving/servables/endpoint.h"

namespace jitney::serving {

struct Served {
  std::string name, version;
  std::shared_ptr<batching::Endpoint> endpoint;
  std::optional<std::string> config;
  std::string reply_head;  // How each inference reply begins.
};

struct Shelf {
  std::map<int64_t, std::shared_ptr<const Served>> versions;
  std::optional<std::string> problem;  // With its latest file.
};

using Catalog = std::map<std::string, Shelf, std::less<>>;

}  // namespace jitney::serving
