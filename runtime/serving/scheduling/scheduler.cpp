#include "runtime/serving/scheduling/scheduler.h"

#include <algorithm>
#include <optional>

namespace jitney::serving {
namespace {

using namespace std::chrono_literals;

constexpr auto kSweepInterval = 25ms;
// Asking whether a client is still there takes a system call, which a short wait is not worth.
constexpr auto kWaitBeforeCheckingClient = 5ms;
// A lone job borrows the other workers' threads only after this many lone batches in a row.
constexpr int kLoneBatchesBeforeLending = 4;
// A model whose runs take longer than kMaxBorrowingRun borrows no threads if another model was used
// within kRecentUse, since that model's requests would have to wait.
constexpr auto kMaxBorrowingRun = 20ms;
constexpr auto kRecentUse = 60s;

std::optional<Dropped> is_stale(const Job& job, Clock::time_point now) {
  if (now >= job.deadline) return Dropped::expired;
  if (now - job.arrived > kWaitBeforeCheckingClient && job.abandoned && job.abandoned())
    return Dropped::abandoned;
  return std::nullopt;
}

}  // namespace

Scheduler::Scheduler(const Options& options) : options_(options) {
  try {
    for (int i = 0; i < options.workers; ++i) {
      Worker& worker = *workers_.emplace_back(std::make_unique<Worker>());
      worker.thread = std::jthread([this, &worker] { work(worker); });
    }
    sweeper_ = std::jthread([this] { sweep(); });
  } catch (...) {
    stop(Clock::now());
    throw;
  }
}

Scheduler::Admission Scheduler::submit(std::unique_ptr<Job>& job) {
  const std::scoped_lock lock(mutex_);
  JobQueue& queue = *job->queue;
  if (stopping_) return Admission::stopping;
  if (queue.full() || (!queues_.empty() && bytes_ + job->bytes > options_.max_bytes)) {
    return Admission::full;
  }
  if (job->strand) job->turn = job->strand->next_turn_++;
  bytes_ += job->bytes;
  if (queue.waiting_++ == 0) queues_.push_back(&queue);
  auto place = queue.jobs_.end();
  while (place != queue.jobs_.begin() && (*std::prev(place))->priority > job->priority) --place;
  queue.jobs_.insert(place, std::move(job));
  return Admission::queued;
}

void Scheduler::flush() {
  std::unique_lock lock(mutex_);
  if (queues_.empty() || idle_.empty() || lent_) return;
  Worker& worker = *idle_.back();
  idle_.pop_back();
  worker.called = true;
  lock.unlock();  // Otherwise the worker would wake only to wait for the lock.
  worker.wake.notify_one();
}

// Wakes the worker that became idle last, whose caches and OpenMP threads are still warm.
void Scheduler::wake_one() {
  if (idle_.empty()) return;
  idle_.back()->called = true;
  idle_.back()->wake.notify_one();
  idle_.pop_back();
}

void Scheduler::stop(Clock::time_point deadline) {
  const std::scoped_lock once(stop_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    drop_deadline_ = deadline;
    while (!idle_.empty()) wake_one();
  }
  for (const auto& worker : workers_) worker->thread = {};
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  sweeper_wake_.notify_one();
  sweeper_ = {};
}

std::unique_ptr<Job> Scheduler::take(JobQueue& queue,
                                     std::deque<std::unique_ptr<Job>>::iterator& at) {
  std::unique_ptr<Job> job = std::move(*at);
  at = queue.jobs_.erase(at);
  bytes_ -= job->bytes;
  if (--queue.waiting_ == 0) std::erase(queues_, &queue);
  return job;
}

Jobs Scheduler::take_batch() {
  Jobs batch;
  for (size_t tries = queues_.size(); tries > 0 && batch.empty() && !lent_; --tries) {
    JobQueue& queue = *queues_.front();
    queues_.pop_front();
    queues_.push_back(&queue);
    int64_t rows = 0;
    for (auto at = queue.jobs_.begin(); at != queue.jobs_.end() && rows < queue.max_rows_;) {
      const Job& job = **at;
      const bool joins = batch.empty() ? !job.strand || job.turn == job.strand->current_turn_
                                       : job.mergeable && rows + job.rows <= queue.max_rows_ &&
                                             queue.fit_together(*batch.front(), job);
      if (!joins) {
        ++at;
        continue;
      }
      rows += job.rows;
      if (!batch.emplace_back(take(queue, at))->mergeable) break;
    }
  }
  return batch;
}

bool Scheduler::may_borrow(const Jobs& batch) {
  const JobQueue& queue = *batch.front()->queue;
  const auto now = batch.front()->arrived;
  if (last_queue_ != nullptr && last_queue_ != &queue) last_switch_ = now;
  last_queue_ = &queue;
  const bool alone = batch.size() == 1 && running_ == 0 && queues_.empty();
  lone_batches_needed_ = alone ? std::max(lone_batches_needed_ - 1, 0) : kLoneBatchesBeforeLending;
  const bool sole = last_switch_ == Clock::time_point() || now - last_switch_ > kRecentUse;
  const Clock::duration took = queue.last_run_;
  return options_.lend && lone_batches_needed_ == 0 && took != Clock::duration() &&
         (sole || took < kMaxBorrowingRun);
}

void Scheduler::work(Worker& self) {
  std::unique_lock lock(mutex_);
  while (!stopping_ || !queues_.empty()) {
    Jobs batch = take_batch();
    if (batch.empty()) {
      self.called = false;
      idle_.push_back(&self);
      self.wake.wait(lock, [&] { return self.called; });
      continue;
    }
    const bool borrows = lent_ = may_borrow(batch);
    ++running_;
    if (!queues_.empty()) wake_one();
    lock.unlock();

    std::shared_ptr<JobQueue> queue = batch.front()->queue;
    const std::shared_ptr<Strand> strand = batch.front()->strand;
    const auto start = Clock::now();
    std::erase_if(batch, [&](const std::unique_ptr<Job>& job) {
      const std::optional<Dropped> why = is_stale(*job, start);
      if (why) queue->drop(*job, *why);
      return why.has_value();
    });
    if (!batch.empty()) queue->run(batch, borrows ? options_.threads : threads_per_worker());
    batch.clear();
    queue->last_run_ = Clock::now() - start;
    queue.reset();  // This may destroy the model, which must not happen under the lock.

    lock.lock();
    --running_;
    lent_ = lent_ && !borrows;
    if (strand) ++strand->current_turn_;
  }
  while (!idle_.empty()) wake_one();
}

// Drops expired and abandoned jobs, even while every worker is busy.
void Scheduler::sweep() {
  std::unique_lock lock(mutex_);
  while (!sweeper_wake_.wait_for(lock, kSweepInterval, [&] { return stopped_; })) {
    std::vector<std::pair<std::unique_ptr<Job>, Dropped>> stale;
    const auto now = Clock::now();
    for (JobQueue* queue : std::deque(queues_)) {
      for (auto at = queue->jobs_.begin(); at != queue->jobs_.end();) {
        const Job& job = **at;
        const bool next = !job.strand || job.turn == job.strand->current_turn_;
        const auto why = now >= drop_deadline_ ? Dropped::stopping : is_stale(job, now);
        if (!why || (!next && now < drop_deadline_)) {
          ++at;
          continue;
        }
        if (job.strand) ++job.strand->current_turn_;
        stale.emplace_back(take(*queue, at), *why);
      }
    }
    if (stale.empty()) continue;
    wake_one();
    lock.unlock();
    for (const auto& [job, why] : stale) job->queue->drop(*job, why);
    stale.clear();
    lock.lock();
  }
}

}  // namespace jitney::serving
