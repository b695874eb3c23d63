// The replies that describe the server and its models.
#pragma once

#include "jitney/request.h"
#include "runtime/serving/servables/catalog.h"

namespace jitney::protocol {

Response describe_server();
Response describe_model(const serving::ModelVersions& entry, const serving::Servable& served);
Response describe_config(const serving::Servable& served);
Response describe_statistics(const std::vector<const serving::Servable*>& models);
Response describe_repository(const serving::Catalog& catalog, bool only_ready);

// In Prometheus's text format.
Response describe_metrics(const std::vector<const serving::Servable*>& models);

}  // namespace jitney::protocol
