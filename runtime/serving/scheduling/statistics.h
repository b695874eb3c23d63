// Counts and timings of a model's requests since it was first served.
#pragma once

#include <array>
#include <chrono>
#include <map>
#include <mutex>

namespace jitney::serving {

struct Timing {
  uint64_t count = 0;
  std::chrono::nanoseconds time{};

  void add(std::chrono::nanoseconds more) {
    ++count;
    time += more;
  }
};

// The time spent merging inputs, running the model, and splitting and encoding outputs.
struct Phases {
  Timing input, infer, output;
};

enum class Failure : uint8_t { rejected, canceled, backend, other };

constexpr std::array kLatencyBounds{1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05,
                                    0.1,  0.25,   0.5,  1.0,  2.5,    5.0,  10.0};  // Seconds.

struct Counts {
  Timing success, failure, queue;
  Phases phases;                      // Counted once for each request.
  std::map<int64_t, Phases> batches;  // Counted once for each batch, by its rows.
  uint64_t rows = 0, executions = 0;
  std::array<uint64_t, 4> failures{};                           // By Failure.
  std::array<uint64_t, kLatencyBounds.size() + 1> latencies{};  // A histogram of successes.
  std::chrono::system_clock::time_point last{};

  void fail(Failure why, std::chrono::nanoseconds after) {
    failure.add(after);
    ++failures[static_cast<size_t>(why)];
  }
};

class Statistics {
 public:
  template <class F>
  void update(const F& change) {
    const std::scoped_lock lock(mutex_);
    change(counts_);
  }

  [[nodiscard]] Counts read() const {
    const std::scoped_lock lock(mutex_);
    return counts_;
  }

 private:
  mutable std::mutex mutex_;
  Counts counts_;
};

}  // namespace jitney::serving
