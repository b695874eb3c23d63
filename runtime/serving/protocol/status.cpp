#include "runtime/serving/protocol/status.h"

#include "runtime/common/json.h"
#include "runtime/serving/protocol/describe.h"
#include "runtime/serving/protocol/redaction.h"
#include "runtime/serving/servables/probing.h"

namespace jitney::protocol {
namespace {

// CMake writes status_page.html into this file, as a string literal.
constexpr char kStatusPage[] =
#include <status_page.inc>
    ;

json::array describe_values(const std::vector<ValueSpec>& specs) {
  json::array all;
  for (const ValueSpec& spec : specs) {
    json::object value = describe_value(spec);
    value["type"] = to_string(spec);
    value["optional"] = spec.optional;
    value["labels"] = spec.labels.size();
    all.push_back(std::move(value));
  }
  return all;
}

json::object describe_version(const serving::Servable& served) {
  return {{"version", served.version},
          {"sha256", served.sha256},
          {"format", served.endpoint ? served.endpoint->model().info().format
                                     : served.runner->description.platform},
          {"weight_bytes", served.weight_bytes()},
          {"batches", served.decision().batches},
          {"reason", without_paths(served.decision().reason)},
          {"inputs", describe_values(served.signature().inputs)},
          {"outputs", describe_values(served.signature().outputs)}};
}

}  // namespace

Response status_page() { return {.body = kStatusPage, .content_type = kHtml}; }

Response describe_status(const serving::Catalog& catalog) {
  std::string body;
  for (const auto& [name, entry] : catalog) {
    json::array versions;
    for (const auto& [number, served] : entry.versions) {
      versions.push_back(describe_version(*served));
    }
    body.append(body.empty() ? "" : ",").append(R"({"name":)").append(quote(name));
    body.append(R"(,"state":")").append(entry.state());
    body.append(R"(","problem":)").append(quote(entry.problem.value_or("")));
    body.append(R"(,"versions":)").append(json::serialize(versions)).append("}");
  }
  return {.body = R"({"version":")" JITNEY_VERSION R"(","models":[)" + body + "]}"};
}

Response describe_plan(const serving::Servable& served) {
  if (!served.plan.empty()) return {.body = served.plan};
  if (!served.endpoint) {
    return {.body = R"({"steps":[],"optimizations":["Only a model file has a plan."]})"};
  }
  const serving::Endpoint& endpoint = *served.endpoint;
  json::array steps, notes;
  for (const PlanStep& step :
       serving::Prober(endpoint.model(), endpoint.options()).explain(endpoint.first_call())) {
    steps.push_back(json::object{{"kernel", step.kernel},
                                 {"operator", step.operator_name},
                                 {"reason", without_paths(step.reason)},
                                 {"shape", json::array(step.sizes.begin(), step.sizes.end())},
                                 {"seconds", step.seconds}});
  }
  for (const std::string& note : endpoint.model().info().optimizations) {
    notes.emplace_back(without_paths(note));
  }
  served.plan = json::serialize(json::object{{"steps", steps}, {"optimizations", notes}});
  return {.body = served.plan};
}

}  // namespace jitney::protocol
