// The models that are served.
#pragma once

#include <map>

#include "runtime/serving/servables/endpoint.h"

namespace jitney::serving {

struct Servable {
  std::string name, version;
  std::shared_ptr<serving::Endpoint> endpoint;
  std::optional<std::string> config;
  std::string reply_head;  // The JSON with which every inference response begins.
};

struct ModelVersions {
  std::map<int64_t, std::shared_ptr<const Servable>> versions;
  std::optional<std::string> problem;  // Why the model's latest file is not served.
};

using Catalog = std::map<std::string, ModelVersions, std::less<>>;

}  // namespace jitney::serving
