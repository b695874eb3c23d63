// Records runners' calls in a model's statistics.
#pragma once

#include <algorithm>

#include "runtime/serving/servables/runners/runner.h"

namespace jitney::serving {

inline Failure failure_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Overloaded&) {
    return Failure::rejected;
  } catch (const InputError&) {
    return Failure::other;
  } catch (const std::exception&) {
    return Failure::backend;
  }
}

inline void count_execution(Counts& counts, int64_t rows, Clock::duration time) {
  constexpr int64_t kExactRows = 256;  // Larger sizes are rounded, so that the map stays small.
  const auto size = rows <= kExactRows ? rows : std::bit_ceil(static_cast<uint64_t>(rows));
  counts.batches[static_cast<int64_t>(size)].infer.add(time);
  ++counts.executions;
  counts.last = std::chrono::system_clock::now();
}

inline void count_request(Counts& counts, const Outcome& outcome, int64_t rows,
                          Clock::time_point arrived, Clock::time_point now) {
  if (outcome.error) return counts.fail(failure_of(outcome.error), now - arrived);
  const Clock::time_point started = outcome.started.value_or(arrived);
  counts.rows += rows;
  counts.queue.add(started - arrived);
  counts.phases.infer.add(now - started);
  counts.success.add(now - arrived);
  const double seconds = std::chrono::duration<double>(now - arrived).count();
  ++counts.latencies[std::ranges::lower_bound(kLatencyBounds, seconds) - kLatencyBounds.begin()];
}

}  // namespace jitney::serving
