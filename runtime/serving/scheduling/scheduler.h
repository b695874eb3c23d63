// Bounded queues, and the workers that take batches from them. Nothing here knows torch, so it can
// be tested under ThreadSanitizer.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace jitney::batching {

using Clock = std::chrono::steady_clock;

class Lane;

// Jobs of one strand run one at a time and in order, also across lanes.
class Strand {
  friend class Scheduler;
  uint64_t issued_ = 0, serving_ = 0;
};

struct Job {
  virtual ~Job() = default;

  std::shared_ptr<Lane> lane;
  std::shared_ptr<Strand> strand;
  size_t bytes = 0;
  int64_t rows = 1;
  bool mergeable = false;
  uint64_t priority = UINT64_MAX;  // The smallest goes first.
  Clock::time_point arrived = Clock::now(), deadline = Clock::time_point::max();
  std::function<bool()> abandoned;
  uint64_t turn = 0;  // In its strand.
};
using Jobs = std::vector<std::unique_ptr<Job>>;

enum class Dropped : uint8_t { expired, abandoned, stopping };

// One model's queue. Each job ends in exactly one call of run() or drop(), which must not throw.
class Lane {
 public:
  Lane(size_t max_jobs, int64_t max_rows) : max_jobs_(max_jobs), max_rows_(max_rows) {}
  virtual ~Lane() = default;

  // Asked under the scheduler's lock, of mergeable jobs.
  [[nodiscard]] virtual bool fit_together(const Job& first, const Job& other) const = 0;
  virtual void run(std::span<std::unique_ptr<Job>> batch, int threads) = 0;
  virtual void drop(Job& job, Dropped why) = 0;

  [[nodiscard]] size_t waiting() const { return waiting_; }
  [[nodiscard]] bool full() const { return waiting_ >= max_jobs_; }

 private:
  friend class Scheduler;
  size_t max_jobs_;
  int64_t max_rows_;
  std::deque<std::unique_ptr<Job>> queue_;
  std::atomic<size_t> waiting_ = 0;
  std::atomic<Clock::duration> last_run_{};
};

class Scheduler {
 public:
  struct Options {
    int workers;
    int threads;  // For all workers together.
    bool lend;    // Whether a job that is alone gets them all, while others wait for it.
    size_t max_bytes;
  };
  enum class Admission : uint8_t { queued, full, stopping };

  explicit Scheduler(const Options& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { stop(Clock::time_point::max()); }

  // Takes the job only if it is queued. An idle worker sees it at the next flush().
  Admission submit(std::unique_ptr<Job>& job);
  void flush();

  // Refuses new jobs, and returns when the others have ended. Those that have not begun by the
  // deadline are dropped.
  void stop(Clock::time_point deadline);

  [[nodiscard]] int threads_per_worker() const { return options_.threads / options_.workers; }

 private:
  struct Worker {
    std::condition_variable wake;
    bool called = false;
    std::jthread thread;
  };

  void work(Worker& self);
  void sweep();
  Jobs take_batch();
  std::unique_ptr<Job> take(Lane& lane, std::deque<std::unique_ptr<Job>>::iterator& at);
  bool may_borrow(const Jobs& batch);
  void wake_one();

  Options options_;
  std::mutex mutex_, stop_mutex_;
  std::deque<Lane*> lanes_;  // Those with jobs, which keep them alive. They take turns.
  std::vector<Worker*> idle_;
  size_t bytes_ = 0;
  int running_ = 0;
  int crowded_ = 0;  // Counts down over the batches that are alone.
  const Lane* last_lane_ = nullptr;
  Clock::time_point last_switch_{};
  bool lent_ = false, stopping_ = false, stopped_ = false;
  Clock::time_point give_up_ = Clock::time_point::max();
  std::condition_variable sweeper_wake_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::jthread sweeper_;
};

}  // namespace jitney::batching
