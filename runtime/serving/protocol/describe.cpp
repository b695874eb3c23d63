#include "runtime/serving/protocol/describe.h"

#include "runtime/common/json.h"
#include "runtime/serving/protocol/datatypes.h"

namespace jitney::protocol {
namespace {

using serving::Servable;

std::string_view datatype_name(const ValueSpec& spec) {
  if (spec.is_text()) return kText;
  return (spec.dtype ? datatype_of(*spec.dtype) : std::nullopt).value_or("UNKNOWN");
}

json::array shape_of(const ValueSpec& spec) {
  json::array shape;
  for (const Dim& dim : spec.shape.value_or(std::vector<Dim>(1))) {
    shape.emplace_back(dim.size.value_or(-1));
  }
  return shape;
}

std::string platform_of(const Servable& served) {
  if (!served.endpoint) return served.runner->description.platform;
  const std::string& format = served.endpoint->model().info().format;
  return format == "onnx"          ? "onnxruntime_onnx"
         : format == "torchscript" ? "pytorch_libtorch"
                                   : "torch_aoti";
}

json::object describe_timing(const serving::Timing& timing) {
  return {{"count", timing.count}, {"ns", timing.time.count()}};
}

void add_phases(json::object& to, const serving::Phases& phases) {
  to["compute_input"] = describe_timing(phases.input);
  to["compute_infer"] = describe_timing(phases.infer);
  to["compute_output"] = describe_timing(phases.output);
}

json::object derived_config(const Servable& served) {
  const serving::Endpoint& endpoint = *served.endpoint;
  const Signature& signature = endpoint.model().signature();
  // In Triton's terms a model batches only if every input does.
  const bool batches = endpoint.decision().batches &&
                       std::ranges::all_of(signature.inputs, [](const ValueSpec& spec) {
                         return spec.type == "Tensor" && spec.shape && !spec.shape->empty();
                       });
  const auto describe = [&](const std::vector<ValueSpec>& specs, bool inputs) {
    json::array all;
    for (const ValueSpec& spec : specs) {
      const std::string_view type = datatype_name(spec);
      json::array dims = shape_of(spec);
      if (batches && spec.shape && !dims.empty()) dims.erase(dims.begin());
      json::object entry{{"name", spec.name},
                         {"data_type", "TYPE_" + std::string(type == kText       ? "STRING"
                                                             : type == "UNKNOWN" ? "INVALID"
                                                                                 : type)},
                         {"dims", std::move(dims)}};
      if (inputs) entry["optional"] = spec.optional;
      all.push_back(std::move(entry));
    }
    return all;
  };
  json::object config{{"name", served.name},
                      {"platform", platform_of(served)},
                      {"max_batch_size", batches ? endpoint.options().max_batch_size : 0},
                      {"input", describe(signature.inputs, true)},
                      {"output", describe(signature.outputs, false)}};
  if (batches) config["dynamic_batching"].emplace_object();
  if (endpoint.model().stateful()) {
    config["sequence_batching"].emplace_object()["max_sequence_idle_microseconds"] =
        endpoint.options().sequence_idle.count();
  }
  return config;
}

}  // namespace

Response describe_server() {
  return {.body = R"({"name":"jitney","version":")" JITNEY_VERSION
                  R"json(","extensions":["binary_tensor_data","classification","sequence",)json"
                  R"json("sequence(string_id)","schedule_policy","statistics",)json"
                  R"json("model_configuration","model_repository"]})json"};
}

json::object describe_value(const ValueSpec& spec) {
  return {{"name", spec.name},
          {"datatype", std::string(datatype_name(spec))},
          {"shape", shape_of(spec)}};
}

Response describe_model(const serving::ModelVersions& entry, const Servable& served) {
  const auto describe = [](const std::vector<ValueSpec>& specs) {
    json::array all;
    for (const ValueSpec& spec : specs) all.push_back(describe_value(spec));
    return all;
  };
  json::object metadata{{"name", served.name}, {"platform", platform_of(served)}};
  json::array versions;
  for (const auto& [number, other] : entry.versions) versions.emplace_back(other->version);
  metadata["versions"] = std::move(versions);
  metadata["inputs"] = describe(served.signature().inputs);
  metadata["outputs"] = describe(served.signature().outputs);
  return {.body = json::serialize(metadata)};
}

void complete_config(Servable& served, const std::optional<std::string>& given) {
  json::object derived = derived_config(served);
  json::object config = given ? parse_json(*given).as_object() : json::object();
  const auto is_missing = [&](json::string_view key) {
    const json::value* value = config.if_contains(key);
    return value == nullptr || *value == "" || *value == json::array();
  };
  // Without any tensors, a max_batch_size of 0 only means that it was left out too.
  if (is_missing("input") && is_missing("output") && !is_missing("max_batch_size") &&
      config["max_batch_size"] == 0) {
    config.erase("max_batch_size");
  }
  if (!is_missing("max_batch_size")) derived.erase("dynamic_batching");
  for (const auto& field : derived) {
    if (is_missing(field.key())) config[field.key()] = field.value();
  }
  served.has_batch_axis = !given || config["max_batch_size"] != 0;
  served.config = json::serialize(config);
}

Response describe_statistics(const std::vector<const Servable*>& models) {
  json::array all;
  for (const Servable* served : models) {
    const serving::Counts counts = served->statistics()->read();
    json::object times{{"success", describe_timing(counts.success)},
                       {"fail", describe_timing(counts.failure)},
                       {"queue", describe_timing(counts.queue)},
                       {"cache_hit", describe_timing({})},
                       {"cache_miss", describe_timing({})}};
    add_phases(times, counts.phases);
    json::array batches;
    for (const auto& [rows, phases] : counts.batches) {
      json::object& batch = batches.emplace_back(json::object()).get_object();
      batch["batch_size"] = rows;
      add_phases(batch, phases);
    }
    const auto last = std::chrono::floor<std::chrono::milliseconds>(counts.last.time_since_epoch());
    all.push_back(json::object{{"name", served->name},
                               {"version", served->version},
                               {"last_inference", last.count()},
                               {"inference_count", counts.rows},
                               {"execution_count", counts.executions},
                               {"inference_stats", std::move(times)},
                               {"batch_stats", std::move(batches)}});
  }
  return {.body = R"({"model_stats":)" + json::serialize(all) + "}"};
}

Response describe_repository(const serving::Catalog& catalog, bool only_ready) {
  std::string body;
  for (const auto& [name, entry] : catalog) {
    const auto add = [&, &name = name, &entry = entry](const std::string& rest) {
      body.append(body.empty() ? "" : ",").append(R"({"name":)").append(quote(name)).append(rest);
      body.append(R"(,"reason":)").append(quote(entry.problem.value_or(""))).append("}");
    };
    for (const auto& [number, served] : entry.versions) {
      add(R"(,"version":")" + served->version + R"(","state":"READY")" +
          (served->sha256.empty() ? "" : R"(,"sha256":)" + quote(served->sha256)));
    }
    if (entry.versions.empty() && (!only_ready || entry.is_available())) {
      add(c10::str(R"(,"state":")", entry.state(), '"'));
    }
  }
  return {.body = "[" + body + "]"};
}

}  // namespace jitney::protocol
