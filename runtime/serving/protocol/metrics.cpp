#include <sstream>

#include "runtime/common/resident_memory.h"
#include "runtime/serving/protocol/describe.h"

namespace jitney::protocol {
namespace {

using serving::Counts;

struct Row {
  std::string labels;
  Counts counts;
  const serving::Servable* served;
};

std::string escaped(std::string_view label) {
  std::string text;
  for (const char c : label) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text;
}

class Writer {
 public:
  explicit Writer(const serving::Catalog& catalog) : catalog_(catalog) {
    out_.imbue(std::locale::classic());
    out_.precision(12);
    for (const auto& [name, entry] : catalog) {
      for (const auto& [number, served] : entry.versions) {
        rows_.push_back({"model=\"" + escaped(name) + "\",version=\"" + served->version + '"',
                         served->statistics()->read(), served.get()});
      }
    }
  }

  // Writes one metric family. `write` is called for each served version, and emits its lines.
  template <class F>
  void family(const std::string& name, const char* type, const char* help, const F& write) {
    head(name, type, help);
    for (const Row& row : rows_) {
      write(row, [&](const char* suffix, const std::string& label, auto value) {
        out_ << name << suffix << '{' << row.labels << label << "} " << value << '\n';
      });
    }
  }

  template <class F>
  void counter(const std::string& name, const char* help, const F& value) {
    family("nv_inference_" + name, "counter", help,
           [&](const Row& row, const auto& line) { line("", "", value(row.counts)); });
  }

  // One line for each model, whether or not it is served.
  template <class F>
  void by_model(const std::string& name, const char* type, const char* help, const F& value) {
    head(name, type, help);
    for (const auto& [model, entry] : catalog_) {
      out_ << name << "{model=\"" << escaped(model) << "\"} " << value(entry) << '\n';
    }
  }

  void single(const std::string& name, const char* type, const char* help, uint64_t value) {
    head(name, type, help);
    out_ << name << ' ' << value << '\n';
  }

  [[nodiscard]] std::string text() const { return out_.str(); }

 private:
  void head(const std::string& name, const char* type, const char* help) {
    out_ << "# HELP " << name << ' ' << help << "\n# TYPE " << name << ' ' << type << '\n';
  }

  const serving::Catalog& catalog_;
  std::vector<Row> rows_;
  std::ostringstream out_;
};

int64_t microseconds(const serving::Timing& timing) { return timing.time.count() / 1000; }

std::string at_most(double bound) { return c10::str(",le=\"", bound, '"'); }

}  // namespace

Response describe_metrics(const serving::Catalog& catalog, const serving::MemoryBudget& budget,
                          uint64_t dropped_log_lines) {
  Writer out(catalog);
  out.counter("request_success", "Requests that were answered",
              [](const Counts& c) { return c.success.count; });
  out.family("nv_inference_request_failure", "counter", "Requests that failed",
             [](const Row& row, const auto& line) {
               size_t i = 0;
               for (const char* reason : {"REJECTED", "CANCELED", "BACKEND", "OTHER"}) {
                 line("", c10::str(",reason=\"", reason, '"'), row.counts.failures[i++]);
               }
             });
  out.counter("count", "Rows that were answered", [](const Counts& c) { return c.rows; });
  out.counter("exec_count", "Calls of the model", [](const Counts& c) { return c.executions; });
  out.family("nv_inference_pending_request_count", "gauge", "Requests that are waiting",
             [](const Row& row, const auto& line) { line("", "", row.served->waiting()); });
  out.counter("request_duration_us", "Time from arrival to answer",
              [](const Counts& c) { return microseconds(c.success); });
  out.counter("queue_duration_us", "Time spent waiting",
              [](const Counts& c) { return microseconds(c.queue); });
  out.counter("compute_input_duration_us", "Time spent merging inputs",
              [](const Counts& c) { return microseconds(c.phases.input); });
  out.counter("compute_infer_duration_us", "Time spent in the model",
              [](const Counts& c) { return microseconds(c.phases.infer); });
  out.counter("compute_output_duration_us", "Time spent encoding outputs",
              [](const Counts& c) { return microseconds(c.phases.output); });

  out.family("jitney_request_duration_seconds", "histogram", "Time from arrival to answer",
             [](const Row& row, const auto& line) {
               uint64_t count = 0;
               for (size_t i = 0; i < serving::kLatencyBounds.size(); ++i) {
                 line("_bucket", at_most(serving::kLatencyBounds[i]),
                      count += row.counts.latencies[i]);
               }
               line("_bucket", ",le=\"+Inf\"", row.counts.success.count);
               line("_sum", "", std::chrono::duration<double>(row.counts.success.time).count());
               line("_count", "", row.counts.success.count);
             });
  out.family("jitney_batch_size", "histogram", "Rows in a call of the model",
             [](const Row& row, const auto& line) {
               uint64_t count = 0;
               auto batch = row.counts.batches.begin();
               for (int bound = 1; bound <= 256; bound *= 2) {
                 for (; batch != row.counts.batches.end() && batch->first <= bound; ++batch)
                   count += batch->second.infer.count;
                 line("_bucket", at_most(bound), count);
               }
               line("_bucket", ",le=\"+Inf\"", row.counts.executions);
               line("_sum", "", row.counts.rows);
               line("_count", "", row.counts.executions);
             });

  out.family("jitney_open_sequences", "gauge", "Sequences that hold a state",
             [](const Row& row, const auto& line) { line("", "", row.served->open_sequences()); });
  out.family("jitney_model_weight_bytes", "gauge", "The size of the weights, as they were saved",
             [](const Row& row, const auto& line) { line("", "", row.served->weight_bytes()); });
  using serving::ModelVersions;
  out.by_model("jitney_model_loads_total", "counter", "Versions that began to be served",
               [](const ModelVersions& entry) { return entry.loads; });
  out.by_model("jitney_model_reloads_total", "counter", "Loads while a version was being served",
               [](const ModelVersions& entry) { return entry.reloads; });
  out.by_model("jitney_model_problem", "gauge", "1 while the repository index gives a reason",
               [](const ModelVersions& entry) { return entry.problem ? 1 : 0; });
  out.single("process_resident_memory_bytes", "gauge", "Resident memory", resident_bytes());
  out.single("jitney_request_memory_bytes", "gauge", "Memory that requests and replies hold",
             budget.used());
  out.single("jitney_request_memory_limit_bytes", "gauge", "The budget for requests and replies",
             budget.limit());
  out.single("jitney_dropped_log_lines_total", "counter", "Lines that stderr had no room for",
             dropped_log_lines);
  return {.body = out.text(), .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace jitney::protocol
