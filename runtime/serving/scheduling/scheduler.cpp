#include "runtime/serving/scheduling/scheduler.h"

#include <algorithm>
#include <optional>

namespace jitney::batching {
namespace {

using namespace std::chrono_literals;

constexpr auto kSweepInterval = 25ms;
// Asking whether a client is still there takes a system call, which a short wait is not worth.
constexpr auto kPatience = 5ms;
// Threads are lent only after this many batches in a row have been alone.
constexpr int kCalm = 4;
// A slower model does not borrow while others are in use, since they would wait for it.
constexpr auto kQuick = 20ms;
constexpr auto kInUse = 60s;

std::optional<Dropped> is_stale(const Job& job, Clock::time_point now) {
  if (now >= job.deadline) return Dropped::expired;
  if (now - job.arrived > kPatience && job.abandoned && job.abandoned()) return Dropped::abandoned;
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
  Lane& lane = *job->lane;
  if (stopping_) return Admission::stopping;
  if (lane.full() || (!lanes_.empty() && bytes_ + job->bytes > options_.max_bytes)) {
    return Admission::full;
  }
  if (job->strand) job->turn = job->strand->issued_++;
  bytes_ += job->bytes;
  if (lane.waiting_++ == 0) lanes_.push_back(&lane);
  auto place = lane.queue_.end();
  while (place != lane.queue_.begin() && (*std::prev(place))->priority > job->priority) --place;
  lane.queue_.insert(place, std::move(job));
  return Admission::queued;
}

void Scheduler::flush() {
  std::unique_lock lock(mutex_);
  if (lanes_.empty() || idle_.empty() || lent_) return;
  Worker& worker = *idle_.back();
  idle_.pop_back();
  worker.called = true;
  lock.unlock();  // Or it would wake only to wait for the lock.
  worker.wake.notify_one();
}

// The worker that rested last goes first: its caches and its team of threads are warm.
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
    give_up_ = deadline;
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

std::unique_ptr<Job> Scheduler::take(Lane& lane, std::deque<std::unique_ptr<Job>>::iterator& at) {
  std::unique_ptr<Job> job = std::move(*at);
  at = lane.queue_.erase(at);
  bytes_ -= job->bytes;
  if (--lane.waiting_ == 0) std::erase(lanes_, &lane);
  return job;
}

Jobs Scheduler::take_batch() {
  Jobs batch;
  for (size_t tries = lanes_.size(); tries > 0 && batch.empty() && !lent_; --tries) {
    Lane& lane = *lanes_.front();
    lanes_.pop_front();
    lanes_.push_back(&lane);
    int64_t rows = 0;
    for (auto at = lane.queue_.begin(); at != lane.queue_.end() && rows < lane.max_rows_;) {
      const Job& job = **at;
      const bool joins = batch.empty() ? !job.strand || job.turn == job.strand->serving_
                                       : job.mergeable && rows + job.rows <= lane.max_rows_ &&
                                             lane.fit_together(*batch.front(), job);
      if (!joins) {
        ++at;
        continue;
      }
      rows += job.rows;
      if (!batch.emplace_back(take(lane, at))->mergeable) break;
    }
  }
  return batch;
}

bool Scheduler::may_borrow(const Jobs& batch) {
  const Lane& lane = *batch.front()->lane;
  const auto now = batch.front()->arrived;
  if (last_lane_ != nullptr && last_lane_ != &lane) last_switch_ = now;
  last_lane_ = &lane;
  const bool alone = batch.size() == 1 && running_ == 0 && lanes_.empty();
  crowded_ = alone ? std::max(crowded_ - 1, 0) : kCalm;
  const bool sole = last_switch_ == Clock::time_point() || now - last_switch_ > kInUse;
  const Clock::duration took = lane.last_run_;
  return options_.lend && crowded_ == 0 && took != Clock::duration() && (sole || took < kQuick);
}

void Scheduler::work(Worker& self) {
  std::unique_lock lock(mutex_);
  while (!stopping_ || !lanes_.empty()) {
    Jobs batch = take_batch();
    if (batch.empty()) {
      self.called = false;
      idle_.push_back(&self);
      self.wake.wait(lock, [&] { return self.called; });
      continue;
    }
    const bool borrows = lent_ = may_borrow(batch);
    ++running_;
    if (!lanes_.empty()) wake_one();
    lock.unlock();

    std::shared_ptr<Lane> lane = batch.front()->lane;
    const std::shared_ptr<Strand> strand = batch.front()->strand;
    const auto start = Clock::now();
    std::erase_if(batch, [&](const std::unique_ptr<Job>& job) {
      const std::optional<Dropped> why = is_stale(*job, start);
      if (why) lane->drop(*job, *why);
      return why.has_value();
    });
    if (!batch.empty()) lane->run(batch, borrows ? options_.threads : threads_per_worker());
    batch.clear();
    lane->last_run_ = Clock::now() - start;
    lane.reset();  // Perhaps the model's last reference, which must not go under the lock.

    lock.lock();
    --running_;
    lent_ = lent_ && !borrows;
    if (strand) ++strand->serving_;
  }
  while (!idle_.empty()) wake_one();
}

// Answers for jobs that will not run, also while every worker is busy.
void Scheduler::sweep() {
  std::unique_lock lock(mutex_);
  while (!sweeper_wake_.wait_for(lock, kSweepInterval, [&] { return stopped_; })) {
    std::vector<std::pair<std::unique_ptr<Job>, Dropped>> stale;
    const auto now = Clock::now();
    for (Lane* lane : std::deque(lanes_)) {
      for (auto at = lane->queue_.begin(); at != lane->queue_.end();) {
        const Job& job = **at;
        const bool next = !job.strand || job.turn == job.strand->serving_;
        const auto why = now >= give_up_ ? Dropped::stopping : is_stale(job, now);
        if (!why || (!next && now < give_up_)) {
          ++at;
          continue;
        }
        if (job.strand) ++job.strand->serving_;
        stale.emplace_back(take(*lane, at), *why);
      }
    }
    if (stale.empty()) continue;
    wake_one();
    lock.unlock();
    for (const auto& [job, why] : stale) job->lane->drop(*job, why);
    stale.clear();
    lock.lock();
  }
}

}  // namespace jitney::batching
