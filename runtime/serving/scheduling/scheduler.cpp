#include "runtime/serving/scheduling/scheduler.h"

#include <algorithm>
#include <optional>

namespace jitney::serving {
namespace {

using namespace std::chrono_literals;

constexpr auto kSweepInterval = 25ms;
// Asking whether a client is still there takes a system call, which a short wait is not worth.
constexpr auto kWaitBeforeCheckingClient = 5ms;
constexpr int64_t kLeastStepsInBatch = 12;

std::optional<Dropped> is_stale(const Job& job, Clock::time_point now,
                                Clock::time_point give_up_at) {
  if (now >= give_up_at) return Dropped::stopping;
  if (job.strand && job.strand->is_broken) return Dropped::broken_strand;
  if (now >= job.deadline && !job.is_delayable) return Dropped::expired;
  if (now - job.arrived > kWaitBeforeCheckingClient && job.abandoned && job.abandoned()) {
    return Dropped::abandoned;
  }
  return std::nullopt;
}

}  // namespace

Scheduler::Scheduler(const Options& options)
    : options_(options), shares_({options.workers, options.lend}) {
  try {
    for (int i = 0; i < options.workers + options.spares; ++i) {
      Worker& worker = *workers_.emplace_back(std::make_unique<Worker>());
      worker.thread = std::jthread([this, &worker] { work(worker); });
    }
    sweeper_ = std::jthread([this] { sweep(); });
  } catch (...) {
    stop();
    throw;
  }
}

Scheduler::Admission Scheduler::submit(std::unique_ptr<Job>& job) {
  const std::scoped_lock lock(mutex_);
  JobQueue& queue = *job->queue;
  if (stopping_) return Admission::stopping;
  if (queue.full()) return Admission::full;
  if (job->strand) job->turn = job->strand->next_turn_++;
  if (queue.waiting_++ == 0) {
    queues_.push_back(&queue);
    shares_.activate(queue.account_);
  }
  const auto goes_after = [&](const Job& other) {
    return other.priority > job->priority || (other.is_delayable && other.deadline <= job->arrived);
  };
  auto place = queue.jobs_.end();
  while (place != queue.jobs_.begin() && goes_after(**std::prev(place))) --place;
  queue.jobs_.insert(place, std::move(job));
  return Admission::queued;
}

bool Scheduler::has_work(Clock::time_point now) const {
  return std::ranges::any_of(
      queues_, [&](const JobQueue* queue) { return shares_.may_start(queue->account_, now); });
}

void Scheduler::flush() {
  const auto now = Clock::now();
  std::unique_lock lock(mutex_);
  Worker* worker = call_for_work(now);
  lock.unlock();  // Otherwise the worker would wake only to wait for the lock.
  if (worker != nullptr) worker->wake.notify_one();
}

// One worker is called at a time, and it calls the next if it leaves work. Otherwise every request
// that arrives while it wakes would call one more, and the work would rotate through cold threads.
Scheduler::Worker* Scheduler::call_for_work(Clock::time_point now) {
  return waking_ == 0 && !idle_.empty() && has_work(now) ? &call_idle_worker() : nullptr;
}

// The one that became idle last, whose caches and OpenMP threads are still warm.
Scheduler::Worker& Scheduler::call_idle_worker() {
  Worker& worker = *idle_.back();
  idle_.pop_back();
  worker.called = true;
  ++waking_;
  return worker;
}

void Scheduler::wake_all() {
  while (!idle_.empty()) call_idle_worker().wake.notify_one();
}

void Scheduler::give_up_at(Clock::time_point deadline) {
  const std::scoped_lock lock(mutex_);
  give_up_at_ = std::min(give_up_at_.load(), deadline);
}

void Scheduler::stop() {
  const std::scoped_lock once(stop_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    wake_all();
  }
  for (const auto& worker : workers_) worker->thread = {};
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  sweeper_wake_.notify_one();
  sweeper_ = {};
}

bool Scheduler::is_next_in_strand(const Job& job) {
  return !job.strand || job.turn == job.strand->current_turn_;
}

std::unique_ptr<Job> Scheduler::take(JobQueue& queue, Position& at) {
  std::unique_ptr<Job> job = std::move(*at);
  at = queue.jobs_.erase(at);
  if (--queue.waiting_ == 0) std::erase(queues_, &queue);
  return job;
}

Scheduler::Jobs Scheduler::take_batch_from(JobQueue& queue) {
  Jobs batch;
  int64_t max_rows = queue.max_rows_;
  // A stream sends its next step only after its reply. If one batch took all of them, the clients,
  // the I/O threads and this worker would take turns, and never work at the same time.
  if (queue.jobs_.front()->strand && options_.workers > 1) {
    max_rows = std::min(max_rows, std::max(kLeastStepsInBatch, std::ssize(queue.jobs_) / 4));
  }
  int64_t rows = 0, length = 0;
  const auto fits = [&](const Job& job) {
    const int64_t padding =
        job.length > length ? rows * (job.length - length) : job.rows * (length - job.length);
    return job.mergeable && rows + job.rows <= max_rows && padding <= queue.max_padding_ &&
           queue.fit_together(*batch.front(), job);
  };
  for (auto at = queue.jobs_.begin(); at != queue.jobs_.end() && rows < max_rows;) {
    const Job& job = **at;
    if (!is_next_in_strand(job) || (!batch.empty() && !fits(job))) {
      ++at;
      continue;
    }
    rows += job.rows;
    length = std::max(length, job.length);
    if (!batch.emplace_back(take(queue, at))->mergeable) break;
  }
  return batch;
}

Scheduler::Jobs Scheduler::take_batch(Clock::time_point now) {
  std::ranges::sort(queues_, {}, [](const JobQueue* queue) { return queue->account_.used; });
  for (JobQueue* queue : queues_) {
    if (!shares_.may_start(queue->account_, now)) continue;
    // `queues_` changes only if this takes a job.
    if (Jobs batch = take_batch_from(*queue); !batch.empty()) return batch;
  }
  return {};
}

void Scheduler::run_batch(Worker& self, JobQueue& queue, Jobs batch, bool borrows) const {
  const auto now = Clock::now();
  std::erase_if(batch, [&](const std::unique_ptr<Job>& job) {
    const std::optional<Dropped> why = is_stale(*job, now, give_up_at_);
    if (why && job->strand) job->strand->is_broken = true;
    if (why) queue.drop(*job, *why);
    return why.has_value();
  });
  if (batch.empty()) return;
  queue.run(batch, borrows ? options_.threads : threads_per_worker(), self.watchdog);
}

void Scheduler::work(Worker& self) {
  std::unique_lock lock(mutex_);
  while (!stopping_ || !queues_.empty()) {
    const auto now = Clock::now();
    Jobs batch = take_batch(now);
    if (batch.empty()) {
      self.called = false;
      idle_.push_back(&self);
      self.wake.wait(lock, [&] { return self.called; });
      --waking_;
      continue;
    }
    std::shared_ptr<JobQueue> queue = batch.front()->queue;
    std::vector<std::shared_ptr<Strand>> strands;
    for (const auto& job : batch) {
      if (job->strand) strands.push_back(job->strand);
    }
    const Clock::time_point arrived = batch.front()->arrived;
    const FairShare::Turn turn =
        shares_.start(queue->account_, batch.size() == 1 && queues_.empty(), now);
    Worker* next = call_for_work(now);

    lock.unlock();
    if (next != nullptr) next->wake.notify_one();
    run_batch(self, *queue, std::move(batch), turn.borrows);
    lock.lock();

    shares_.finish(turn, arrived, Clock::now());
    for (const auto& strand : strands) ++strand->current_turn_;
    // Either may hold the last reference to a model, which must not be destroyed under the lock.
    if (!strands.empty() || queue.use_count() == 1) {
      lock.unlock();
      strands.clear();
      queue.reset();
      lock.lock();
    }
  }
  wake_all();
}

void Scheduler::remove_stale_jobs(JobQueue& queue, Clock::time_point now, DroppedJobs& stale) {
  bool has_delayed = false;
  for (auto at = queue.jobs_.begin(); at != queue.jobs_.end();) {
    const Job& job = **at;
    has_delayed = has_delayed || (job.is_delayable && now >= job.deadline);
    const auto why = is_stale(job, now, give_up_at_);
    if (!why || !is_next_in_strand(job)) {
      ++at;
      continue;
    }
    if (job.strand) job.strand->is_broken = true, ++job.strand->current_turn_;
    stale.emplace_back(take(queue, at), *why);
  }
  if (!has_delayed) return;
  std::deque<std::unique_ptr<Job>> in_time, delayed;
  for (auto& job : queue.jobs_) {
    (job->is_delayable && now >= job->deadline ? delayed : in_time).push_back(std::move(job));
  }
  std::ranges::move(delayed, std::back_inserter(in_time));
  queue.jobs_ = std::move(in_time);
}

// Enforces every deadline, even while all workers are busy.
void Scheduler::sweep() {
  std::unique_lock lock(mutex_);
  while (!sweeper_wake_.wait_for(lock, kSweepInterval, [&] { return stopped_; })) {
    DroppedJobs stale;
    const auto now = Clock::now();
    const bool gives_up = now >= give_up_at_.load();
    for (JobQueue* queue : std::vector(queues_)) remove_stale_jobs(*queue, now, stale);
    // FairShare's answers change with time, and a stopping worker ends once the queues are empty.
    if (Worker* worker = call_for_work(now)) worker->wake.notify_one();
    if (stopping_ && queues_.empty()) wake_all();
    lock.unlock();
    for (const auto& worker : workers_) worker->watchdog.check(now, gives_up);
    for (const auto& [job, why] : stale) job->queue->drop(*job, why);
    stale.clear();
    lock.lock();
  }
}

}  // namespace jitney::serving
