// A unit of work for the scheduler, and the ways in which it can end without a result.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <span>

namespace jitney::serving {

using Clock = std::chrono::steady_clock;

class JobQueue;

// Jobs that share a strand run one at a time and in order, even if they are in different queues.
class Strand {
 public:
  // Set once a job has been dropped or cut short. The later ones are then dropped too.
  std::atomic<bool> is_broken = false;

 private:
  friend class Scheduler;
  uint64_t next_turn_ = 0, current_turn_ = 0;
};

struct Job {
  virtual ~Job() = default;

  std::shared_ptr<JobQueue> queue;
  std::shared_ptr<Strand> strand;
  int64_t rows = 1;
  int64_t length = 0;  // If not zero, a batch pads each row to the length of its longest job.
  bool mergeable = false;
  uint64_t priority = UINT64_MAX;  // The smallest goes first.
  // If it has not begun by the deadline, it is dropped or, with `is_delayable`, goes to the back.
  Clock::time_point arrived = Clock::now(), deadline = Clock::time_point::max();
  bool is_delayable = false;
  std::function<bool()> abandoned;
  uint64_t turn = 0;  // The job's position in its strand.
};

using Batch = std::span<std::unique_ptr<Job>>;

enum class Dropped : uint8_t { expired, overran, abandoned, stopping, broken_strand };

}  // namespace jitney::serving
