// The processes of one Python model. Each has a supervisor, which starts it again when it has
// ended.
#pragma once

#include <condition_variable>

#include "runtime/serving/servables/runners/blueprint.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::serving {

class Process;

class JITNEY_API Instances {
 public:
  // The sole use of one process, until release().
  struct Lease {
    Process& process;
    size_t index;
    uint64_t generation;  // How often this instance has started.
  };
  struct Status {
    int process;  // 0 while there is none.
    bool is_ready;
    size_t resident_bytes;
    std::chrono::system_clock::time_point started;
  };

  // Returns once every instance has loaded the model. Throws LoadError if one cannot.
  Instances(Launch launch, Dispatcher& dispatcher);
  Instances(const Instances&) = delete;
  Instances& operator=(const Instances&) = delete;
  ~Instances() { stop(); }

  // Waits for that instance, or by default for any. Throws Overloaded at the deadline, and at once
  // if it has failed to start again.
  Lease acquire(std::optional<size_t> index, Clock::time_point deadline);
  void release(const Lease& lease);
  // Lets each model finalize itself, and ends the processes. No lease may be held.
  void stop();

  // What the first instance answered when it had loaded, as JSON.
  [[nodiscard]] const std::string& greeting() const { return greeting_; }
  [[nodiscard]] size_t count() const { return launch_.setups.size(); }
  [[nodiscard]] std::vector<Status> statuses() const;
  [[nodiscard]] bool is_ready() const;

 private:
  struct Instance {
    std::shared_ptr<Process> process;
    bool is_started = false, is_busy = false, says_ready = true;
    uint64_t generation = 0;
    std::chrono::system_clock::time_point started;
    std::optional<std::string> problem;  // Why its last start failed.

    [[nodiscard]] bool is_up() const;
  };
  using Lock = std::unique_lock<std::mutex>;

  void supervise(size_t index);
  // Returns the process's greeting. Throws.
  std::string start(size_t index, std::shared_ptr<Process>& process);
  void attend(Instance& instance, Lock& lock, bool has_readiness);
  void on_event(std::string_view line) const;
  void log(std::string_view level, std::string_view message) const;

  const Launch launch_;
  Dispatcher& dispatcher_;
  mutable std::mutex mutex_;
  std::mutex stop_mutex_;
  std::condition_variable changed_, freed_;
  std::vector<Instance> instances_;
  std::string greeting_;
  bool stopping_ = false;
  std::vector<std::jthread> supervisors_;
};

}  // namespace jitney::serving
