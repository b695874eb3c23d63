// The queues and the swap, with no torch, so that ThreadSanitizer sees all of it.
#include "runtime/serving/scheduling/scheduler.h"

#include <gtest/gtest.h>

#include <random>

#include "runtime/serving/servables/snapshot.h"

namespace jitney::serving {
namespace {

using namespace std::chrono_literals;

struct Counted : Strand {
  int last = -1;  // Unguarded: the scheduler must keep its jobs apart.
};

struct Numbered : Job {
  int kind = 0, number = 0;
};

struct Tally {
  std::atomic<int> accepted = 0, ran = 0, dropped = 0, threads = 0, most_threads = 0;
};

class TestQueue : public JobQueue {
 public:
  explicit TestQueue(Tally& tally, Clock::duration work = {})
      : JobQueue(64, 8), tally_(tally), work_(work) {}

  [[nodiscard]] bool fit_together(const Job& a, const Job& b) const override {
    return static_cast<const Numbered&>(a).kind == static_cast<const Numbered&>(b).kind;
  }

  void run(std::span<std::unique_ptr<Job>> batch, int threads) override {
    const int busy = tally_.threads += threads;
    for (int most = 0; most < busy && !tally_.most_threads.compare_exchange_weak(most, busy);) {
    }
    int64_t rows = 0;
    for (const auto& job : batch) {
      EXPECT_TRUE(fit_together(*batch.front(), *job));
      rows += job->rows;
      if (!job->strand) continue;
      const int number = static_cast<Numbered&>(*job).number;
      EXPECT_LT(std::exchange(static_cast<Counted&>(*job->strand).last, number), number);
    }
    EXPECT_TRUE(rows <= 8 || batch.size() == 1);
    std::this_thread::sleep_for(work_);
    tally_.ran += static_cast<int>(batch.size());
    tally_.threads -= threads;
  }

  void drop(Job&, Dropped) override { ++tally_.dropped; }

 private:
  Tally& tally_;
  Clock::duration work_;
};

Scheduler::Admission send(Scheduler& scheduler, Tally& tally, std::unique_ptr<Job> job) {
  const Scheduler::Admission admission = scheduler.submit(job);
  tally.accepted += admission == Scheduler::Admission::queued ? 1 : 0;
  scheduler.flush();
  return admission;
}

std::unique_ptr<Numbered> job_for(std::shared_ptr<JobQueue> queue) {
  auto job = std::make_unique<Numbered>();
  job->queue = std::move(queue);
  return job;
}

TEST(Scheduler, EachAcceptedJobEndsOnceWhileQueuesAreSwappedAndItStops) {
  Tally tally;
  serving::Snapshot<std::shared_ptr<JobQueue>> current;
  const auto swap = [&] {
    current.update([&](auto& queue) { queue = std::make_shared<TestQueue>(tally, 20us); });
  };
  swap();
  Scheduler scheduler({.workers = 3, .threads = 6, .lend = true, .max_bytes = 4000});
  std::vector<std::jthread> clients;
  for (unsigned seed = 0; seed < 4; ++seed) {
    clients.emplace_back([&, seed] {
      std::mt19937 random(seed);
      const auto strand = std::make_shared<Counted>();
      for (int number = 0;; ++number) {
        auto job = job_for(*current.read());
        job->number = number;
        job->kind = static_cast<int>(random() % 2);
        job->rows = 1 + static_cast<int64_t>(random() % 10);
        job->bytes = random() % 100;
        job->priority = random() % 3;
        job->mergeable = random() % 4 != 0;
        if (!job->mergeable) job->strand = strand;
        if (random() % 8 == 0) job->deadline = Clock::now() + 100us;
        if (random() % 8 == 0) job->abandoned = [] { return true; };
        const Scheduler::Admission admission = send(scheduler, tally, std::move(job));
        if (admission == Scheduler::Admission::stopping) return;
        if (admission == Scheduler::Admission::full) std::this_thread::yield();
      }
    });
  }
  while (tally.ran < 3000) {
    swap();
    std::this_thread::sleep_for(2ms);
  }
  scheduler.stop(Clock::time_point::max());
  clients.clear();
  EXPECT_EQ(tally.accepted, tally.ran + tally.dropped);
  EXPECT_GT(tally.dropped, 0);
  EXPECT_LE(tally.most_threads, 6);
}

TEST(Scheduler, AJobThatIsAloneGetsEveryThreadOnlyIfTheyMayBeLent) {
  for (const bool lend : {true, false}) {
    Tally tally;
    const auto queue = std::make_shared<TestQueue>(tally);
    Scheduler scheduler({.workers = 2, .threads = 6, .lend = lend, .max_bytes = 1});
    for (int sent = 1; sent <= 200 && tally.most_threads < 6; ++sent) {
      send(scheduler, tally, job_for(queue));
      while (tally.ran < sent || tally.threads > 0) std::this_thread::yield();
      std::this_thread::sleep_for(1ms);
    }
    EXPECT_EQ(tally.most_threads, lend ? 6 : 3);
  }
}

TEST(Scheduler, StoppingDropsWhatHasNotBegunByTheDeadline) {
  Tally tally;
  const auto queue = std::make_shared<TestQueue>(tally, 100ms);
  const auto strand = std::make_shared<Counted>();
  Scheduler scheduler({.workers = 2, .threads = 2, .lend = false, .max_bytes = 1});
  for (int number = 0; number < 60; ++number) {
    auto job = job_for(queue);
    job->strand = strand;
    job->number = number;
    send(scheduler, tally, std::move(job));
  }
  scheduler.stop(Clock::now());
  EXPECT_EQ(tally.ran + tally.dropped, 60);
  EXPECT_GT(tally.dropped, 30);
}

}  // namespace
}  // namespace jitney::serving
