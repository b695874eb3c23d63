// Passes calls to served models, whatever runs them, and owns the runners.
#pragma once

#include "runtime/serving/servables/catalog.h"
#include "runtime/serving/servables/runners/custom_metrics.h"
#include "runtime/serving/servables/snapshot.h"

namespace jitney::serving {

class Dispatcher {
 public:
  using Model = std::shared_ptr<const Servable>;

  struct Hooks {
    std::function<void(std::string_view level, std::string_view message, std::string_view model)>
        log;
    // Loads a model on another thread, and then calls `next` there. Throws Overloaded.
    std::function<void(const std::string& name, std::function<void(std::exception_ptr)> next)> load;
  };

  // While one exists, this thread's calls wake no worker, so that they can form one batch. Its
  // creator then wakes the workers with flush(), unless it is a worker itself.
  class Gathering {
   public:
    Gathering();
    Gathering(const Gathering&) = delete;
    Gathering& operator=(const Gathering&) = delete;
    ~Gathering();
  };

  Dispatcher(const Snapshot<Catalog>& catalog, Scheduler& scheduler, Hooks given)
      : hooks(std::move(given)), catalog_(catalog), scheduler_(scheduler) {}
  ~Dispatcher() { stop(); }

  // By default the latest version. Returns null for a model that must first be loaded on demand.
  // Throws ModelError.
  [[nodiscard]] Model find(const std::string& name, std::optional<int64_t> version) const;
  [[nodiscard]] bool is_ready(const std::string& name, std::optional<int64_t> version) const;

  // These never throw: any error goes to `call.done`.
  void submit(const std::string& name, std::optional<int64_t> version, Call call);
  void submit(const Model& model, Call call);
  void flush() { scheduler_.flush(); }

  // Keeps the runner until nothing else refers to it, and then stops it on a thread that it does
  // not own.
  void adopt(std::shared_ptr<Runner> runner);
  void give_up_at(Clock::time_point deadline);
  [[nodiscard]] bool gives_up() const { return Clock::now() >= give_up_at_.load(); }
  // Refuses new requests, waits for the accepted ones, and stops every runner.
  void stop();

  const Hooks hooks;
  CustomMetrics metrics;

 private:
  void submit_to_endpoint(Model model, Call& call);
  void submit_to_runner(const Model& model, Call& call);
  void tend();

  const Snapshot<Catalog>& catalog_;
  Scheduler& scheduler_;
  std::atomic<size_t> in_flight_ = 0;  // The calls that runners hold.
  std::atomic<bool> stopping_ = false;
  std::atomic<Clock::time_point> give_up_at_ = Clock::time_point::max();
  std::mutex mutex_, stop_mutex_;
  std::vector<std::shared_ptr<Runner>> runners_;
  std::jthread tender_;
};

}  // namespace jitney::serving
