// Bounded queues, and the workers that take batches from them. Nothing here knows torch, so it can
// be tested under ThreadSanitizer.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/serving/scheduling/fair_share.h"
#include "runtime/serving/scheduling/watchdog.h"

namespace jitney::serving {

// One model's queue. Each job ends in exactly one call of run() or drop(), which must not throw.
class JobQueue {
 public:
  JobQueue(size_t max_jobs, int64_t max_rows) : max_jobs_(max_jobs), max_rows_(max_rows) {}
  virtual ~JobQueue() = default;

  // Whether two mergeable jobs can share a batch. Called under the scheduler's lock, while no other
  // job of their strands runs.
  [[nodiscard]] virtual bool fit_together(const Job& first, const Job& other) const = 0;
  virtual void run(Batch batch, int threads, Watchdog& watchdog) = 0;
  virtual void drop(Job& job, Dropped why) = 0;

  [[nodiscard]] size_t waiting() const { return waiting_; }
  [[nodiscard]] bool full() const { return waiting_ >= max_jobs_; }

 protected:
  void set_max_rows(int64_t rows) { max_rows_ = rows; }
  // The most positions of padding that a job may add to a batch. Set it before the first job.
  void set_max_padding(int64_t positions) { max_padding_ = positions; }

 private:
  friend class Scheduler;
  size_t max_jobs_;
  std::atomic<int64_t> max_rows_;
  int64_t max_padding_ = 0;
  std::deque<std::unique_ptr<Job>> jobs_;
  std::atomic<size_t> waiting_ = 0;
  Account account_;
};

class Scheduler {
 public:
  struct Options {
    int workers;
    int threads;     // For all workers together.
    bool lend;       // Whether a lone job borrows all the threads, making later jobs wait for it.
    int spares = 0;  // Further threads, for the third rule of FairShare.
  };
  enum class Admission : uint8_t { queued, full, stopping };

  explicit Scheduler(const Options& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { stop(); }

  // Moves from `job` only if it is queued. An idle worker sees it at the next flush().
  Admission submit(std::unique_ptr<Job>& job);
  void flush();

  // From this time on, waiting jobs are dropped and running ones are asked to stop. If it is called
  // twice, the earlier time counts.
  void give_up_at(Clock::time_point deadline);
  // Refuses new jobs, and returns when the accepted ones have ended.
  void stop();

  [[nodiscard]] int threads_per_worker() const { return options_.threads / options_.workers; }

 private:
  using Jobs = std::vector<std::unique_ptr<Job>>;
  using Position = std::deque<std::unique_ptr<Job>>::iterator;
  using DroppedJobs = std::vector<std::pair<std::unique_ptr<Job>, Dropped>>;

  struct Worker {
    std::condition_variable wake;
    bool called = false;
    Watchdog watchdog;
    std::jthread thread;
  };

  void work(Worker& self);
  void run_batch(Worker& self, JobQueue& queue, Jobs batch, bool borrows) const;
  void sweep();
  void remove_stale_jobs(JobQueue& queue, Clock::time_point now, DroppedJobs& stale);
  Jobs take_batch(Clock::time_point now);
  Jobs take_batch_from(JobQueue& queue);
  std::unique_ptr<Job> take(JobQueue& queue, Position& at);
  static bool is_next_in_strand(const Job& job);
  [[nodiscard]] bool has_work(Clock::time_point now) const;
  // The caller notifies the worker that these return.
  Worker* call_for_work(Clock::time_point now);
  Worker& call_idle_worker();
  void wake_all();

  Options options_;
  std::mutex mutex_, stop_mutex_;
  FairShare shares_;
  std::vector<JobQueue*> queues_;  // Those that have jobs, which keep them alive.
  std::vector<Worker*> idle_;
  int waking_ = 0;  // Workers that have been called, and do not have the lock yet.
  bool stopping_ = false, stopped_ = false;
  std::atomic<Clock::time_point> give_up_at_ = Clock::time_point::max();
  std::condition_variable sweeper_wake_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::jthread sweeper_;
};

}  // namespace jitney::serving
