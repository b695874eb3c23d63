// The queues and the swap, with no torch, so that ThreadSanitizer sees all of it.
#include "runtime/serving/scheduling/scheduler.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "runtime/serving/scheduling/memory_budget.h"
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

constexpr int64_t kMaxPadding = 4;

class TestQueue : public JobQueue {
 public:
  explicit TestQueue(Tally& tally, Clock::duration work = {})
      : JobQueue(64, 8), tally_(tally), work_(work) {
    set_max_padding(kMaxPadding);
  }

  [[nodiscard]] bool fit_together(const Job& a, const Job& b) const override {
    return static_cast<const Numbered&>(a).kind == static_cast<const Numbered&>(b).kind;
  }

  void run(Batch batch, int threads, Watchdog& watchdog) override {
    const int busy = tally_.threads += threads;
    for (int most = 0; most < busy && !tally_.most_threads.compare_exchange_weak(most, busy);) {
    }
    int64_t rows = 0, length = 0, positions = 0;
    std::set<const Strand*> strands;
    for (const auto& job : batch) {
      length = std::max(length, job->length);
      positions += job->rows * job->length;
      EXPECT_TRUE(fit_together(*batch.front(), *job));
      rows += job->rows;
      if (!job->strand) continue;
      EXPECT_TRUE(strands.insert(job->strand.get()).second);
      const int number = static_cast<Numbered&>(*job).number;
      EXPECT_LT(std::exchange(static_cast<Counted&>(*job->strand).last, number), number);
    }
    EXPECT_LE(rows * length - positions, kMaxPadding * (std::ssize(batch) - 1));
    EXPECT_TRUE(rows <= 8 || batch.size() == 1);
    const std::stop_token stop = watchdog.begin(batch, limit);
    for (const auto end = Clock::now() + work_; Clock::now() < end && !stop.stop_requested();) {
      std::this_thread::sleep_for(std::min<Clock::duration>(work_, 1ms));
    }
    if (const std::optional<Dropped> why = watchdog.end()) last_stop = *why;
    tally_.ran += static_cast<int>(batch.size());
    tally_.threads -= threads;
  }

  void drop(Job&, Dropped) override { ++tally_.dropped; }

  Clock::duration limit = 1h;
  std::atomic<Dropped> last_stop = Dropped::expired;  // No running job is stopped for that.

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
  Scheduler scheduler({.workers = 3, .threads = 6, .lend = true});
  std::vector<std::jthread> clients;
  for (unsigned seed = 0; seed < 4; ++seed) {
    clients.emplace_back([&, seed] {
      std::mt19937 random(seed);
      auto strand = std::make_shared<Counted>();
      for (int number = 0;; ++number) {
        if (strand->is_broken) strand = std::make_shared<Counted>();
        auto job = job_for(*current.read());
        job->number = number;
        job->kind = static_cast<int>(random() % 3);
        job->rows = 1 + static_cast<int64_t>(random() % 10);
        job->is_delayable = random() % 16 == 0;
        job->priority = random() % 3;
        job->mergeable = random() % 4 != 0;
        // A job that is dropped leaves its padding to the rest of its batch, so the bound on
        // padding is checked on a kind that never is.
        if (job->kind == 2) {
          job->length = 1 + static_cast<int64_t>(random() % 6);
        } else {
          if (random() % 2 == 0) job->strand = strand;
          if (random() % 8 == 0) job->deadline = Clock::now() + 100us;
          if (random() % 8 == 0) job->abandoned = [] { return true; };
        }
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
  scheduler.stop();
  clients.clear();
  EXPECT_EQ(tally.accepted, tally.ran + tally.dropped);
  EXPECT_GT(tally.dropped, 0);
  EXPECT_LE(tally.most_threads, 6);
}

TEST(Scheduler, AJobThatIsAloneGetsEveryThreadOnlyIfTheyMayBeLent) {
  for (const bool lend : {true, false}) {
    Tally tally;
    const auto queue = std::make_shared<TestQueue>(tally);
    Scheduler scheduler({.workers = 2, .threads = 6, .lend = lend});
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
  Scheduler scheduler({.workers = 2, .threads = 2, .lend = false});
  for (int number = 0; number < 60; ++number) {
    auto job = job_for(queue);
    job->strand = strand;
    job->number = number;
    send(scheduler, tally, std::move(job));
  }
  scheduler.give_up_at(Clock::now());
  scheduler.stop();
  EXPECT_EQ(tally.ran + tally.dropped, 60);
  EXPECT_GT(tally.dropped, 30);
}

void wait_until(const std::function<bool()>& holds) {
  for (const auto end = Clock::now() + 60s; !holds(); std::this_thread::sleep_for(1ms)) {
    ASSERT_LT(Clock::now(), end);
  }
}

TEST(Scheduler, ARunningJobStopsAtItsLimitWhenItsClientGoesAndAtShutdown) {
  for (const Dropped why : {Dropped::overran, Dropped::abandoned, Dropped::stopping}) {
    Tally tally;
    const auto queue = std::make_shared<TestQueue>(tally, 1h);
    if (why == Dropped::overran) queue->limit = 10ms;
    Scheduler scheduler({.workers = 1, .threads = 1, .lend = false});
    auto job = job_for(queue);
    job->abandoned = [&] { return why == Dropped::abandoned && tally.threads > 0; };
    send(scheduler, tally, std::move(job));
    wait_until([&] { return tally.most_threads > 0; });
    if (why == Dropped::stopping) scheduler.give_up_at(Clock::now());
    scheduler.stop();
    EXPECT_EQ(queue->last_stop, why);
  }
}

TEST(Scheduler, OtherModelsRunWhileOneHoldsEveryWorker) {
  Tally endless, quick;
  const auto stuck = std::make_shared<TestQueue>(endless, 1h);
  const auto other = std::make_shared<TestQueue>(quick);
  Scheduler scheduler({.workers = 2, .threads = 2, .lend = true, .spares = 2});
  for (int i = 0; i < 5; ++i) send(scheduler, endless, job_for(stuck));
  wait_until([&] { return endless.threads == 2; });
  for (int i = 0; i < 50; ++i) send(scheduler, quick, job_for(other));
  wait_until([&] { return quick.ran == 50; });
  EXPECT_EQ(endless.most_threads, 2);
  scheduler.give_up_at(Clock::now());
}

// Time is simulated, so the outcome does not depend on the machine.
TEST(FairShare, ASlowModelLeavesAWorkerOnlyWhileAnotherIsInSteadyUse) {
  FairShare shares({.workers = 2, .lend = false});
  Account slow{.last_run = 100ms}, quick;
  Clock::time_point now = Clock::now();
  shares.start(slow, false, now);
  EXPECT_TRUE(shares.may_start(slow, now));
  for (int i = 0; i < 50; ++i, now += 200us) {
    shares.finish(shares.start(quick, false, now), now, now + 20us);
  }
  EXPECT_FALSE(shares.may_start(slow, now));
  EXPECT_TRUE(shares.may_start(quick, now));
  EXPECT_LT(quick.used, slow.used);

  now += 150ms;
  shares.finish(shares.start(quick, false, now), now, now + 20us);
  EXPECT_TRUE(shares.may_start(slow, now + 10ms));
}

TEST(FairShare, ModelsThatAlwaysHaveWorkGetEqualTime) {
  FairShare shares({.workers = 1, .lend = false});
  Account accounts[2];
  const Clock::duration runs[] = {50ms, 1ms};
  Clock::duration totals[2] = {};
  Clock::time_point now = Clock::now();
  for (int i = 0; i < 2000; ++i) {
    const int next = accounts[0].used <= accounts[1].used ? 0 : 1;
    const FairShare::Turn turn = shares.start(accounts[next], false, now);
    shares.finish(turn, turn.started, now += runs[next]);
    totals[next] += runs[next];
  }
  EXPECT_LE(std::chrono::abs(totals[0] - totals[1]), 50ms);
}

TEST(MemoryBudget, ConcurrentReservationsStayUnderTwiceTheLimit) {
  constexpr size_t kLimit = 16 << 20;
  const auto budget = std::make_shared<MemoryBudget>(kLimit);
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      std::deque<Reservation> held;
      for (int i = 0; i < 5000; ++i) {
        if (held.size() > 300 || (!held.empty() && random() % 3 == 0)) held.pop_front();
        std::ignore =
            held.emplace_back(budget).try_resize(random() % (i % 9 ? 60'000 : 2 * kLimit));
        EXPECT_LE(budget->used(), kLimit / 4 * 7);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(budget->used(), 0);
  Reservation large(budget), second(budget), small(budget);
  EXPECT_FALSE(large.try_resize(2 * kLimit));
  EXPECT_TRUE(large.try_resize(kLimit + kLimit / 2));
  EXPECT_FALSE(second.try_resize(1 << 20));
  EXPECT_TRUE(small.try_resize(1000));
}

}  // namespace
}  // namespace jitney::serving
