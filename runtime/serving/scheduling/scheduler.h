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

namespace jitney::serving {

using Clock = std::chrono::steady_clock;

class JobQueue;

// Jobs that share a strand run one at a time and in order, even if they are in different queues.
class Strand {
  friend class Scheduler;
  uint64_t next_turn_ = 0, current_turn_ = 0;
};

struct Job {
  virtual ~Job() = default;

  std::shared_ptr<JobQueue> queue;
  std::shared_ptr<Strand> strand;
  size_t bytes = 0;
  int64_t rows = 1;
  bool mergeable = false;
  uint64_t priority = UINT64_MAX;  // The smallest goes first.
  Clock::time_point arrived = Clock::now(), deadline = Clock::time_point::max();
  std::function<bool()> abandoned;
  uint64_t turn = 0;  // The job's position in its strand.
};
using Jobs = std::vector<std::unique_ptr<Job>>;

enum class Dropped : uint8_t { expired, abandoned, stopping };

// One model's queue. Each job ends in exactly one call of run() or drop(), which must not throw.
class JobQueue {
 public:
  JobQueue(size_t max_jobs, int64_t max_rows) : max_jobs_(max_jobs), max_rows_(max_rows) {}
  virtual ~JobQueue() = default;

  // Whether two mergeable jobs can share a batch. Called under the scheduler's lock.
  [[nodiscard]] virtual bool fit_together(const Job& first, const Job& other) const = 0;
  virtual void run(std::span<std::unique_ptr<Job>> batch, int threads) = 0;
  virtual void drop(Job& job, Dropped why) = 0;

  [[nodiscard]] size_t waiting() const { return waiting_; }
  [[nodiscard]] bool full() const { return waiting_ >= max_jobs_; }

 private:
  friend class Scheduler;
  size_t max_jobs_;
  int64_t max_rows_;
  std::deque<std::unique_ptr<Job>> jobs_;
  std::atomic<size_t> waiting_ = 0;
  std::atomic<Clock::duration> last_run_{};
};

class Scheduler {
 public:
  struct Options {
    int workers;
    int threads;  // For all workers together.
    bool lend;    // Whether a lone job borrows all the threads, making later jobs wait for it.
    size_t max_bytes;
  };
  enum class Admission : uint8_t { queued, full, stopping };

  explicit Scheduler(const Options& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { stop(Clock::time_point::max()); }

  // Moves from `job` only if it is queued. An idle worker sees it at the next flush().
  Admission submit(std::unique_ptr<Job>& job);
  void flush();

  // Refuses new jobs, and returns when the accepted ones have ended. Jobs that have not begun by
  // the deadline are dropped.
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
  std::unique_ptr<Job> take(JobQueue& queue, std::deque<std::unique_ptr<Job>>::iterator& at);
  bool may_borrow(const Jobs& batch);
  void wake_one();

  Options options_;
  std::mutex mutex_, stop_mutex_;
  // The queues that have jobs, in round-robin order. Their jobs keep them alive.
  std::deque<JobQueue*> queues_;
  std::vector<Worker*> idle_;
  size_t bytes_ = 0;
  int running_ = 0;
  int lone_batches_needed_ = 0;  // How many more lone batches must pass before threads are lent.
  const JobQueue* last_queue_ = nullptr;
  Clock::time_point last_switch_{};
  bool lent_ = false, stopping_ = false, stopped_ = false;
  Clock::time_point drop_deadline_ = Clock::time_point::max();
  std::condition_variable sweeper_wake_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::jthread sweeper_;
};

}  // namespace jitney::serving
