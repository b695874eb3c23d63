#include "runtime/serving/servables/runners/instances.h"

#include "runtime/common/resident_memory.h"
#include "runtime/common/text.h"
#include "runtime/serving/servables/runners/conversation.h"

namespace jitney::serving {
namespace {

using namespace std::chrono_literals;

constexpr auto kReadinessInterval = 1s, kReadinessLimit = 5s, kFinalizeLimit = 5s;
constexpr std::chrono::milliseconds kFirstRestartDelay = 250ms, kLongestRestartDelay = 30s;

}  // namespace

bool Instances::Instance::is_up() const { return is_started && process && process->is_alive(); }

Instances::Instances(Launch launch, Dispatcher& dispatcher)
    : launch_(std::move(launch)), dispatcher_(dispatcher), instances_(count()) {
  try {
    for (size_t i = 0; i < count(); ++i) supervisors_.emplace_back([this, i] { supervise(i); });
    Lock lock(mutex_);
    changed_.wait(lock, [&] {
      for (const Instance& instance : instances_) {
        if (instance.problem) throw LoadError(*instance.problem);
      }
      return std::ranges::all_of(instances_, [](const auto& one) { return one.generation > 0; });
    });
  } catch (const std::exception&) {
    stop();
    throw;
  }
}

void Instances::log(std::string_view level, std::string_view message) const {
  dispatcher_.hooks.log(level, message, launch_.model);
}

// An event is ["log", level, message], or ["metric", family, type, help, adds, {series: value}].
void Instances::on_event(std::string_view line) const {
  try {
    const json::value event = parse_json(line);
    if (event.at(0) == "log") return log(text_of(event.at(1)), text_of(event.at(2)));
    for (const auto& series : event.at(5).as_object()) {
      dispatcher_.metrics.apply({text_of(event.at(1)), text_of(event.at(2)), text_of(event.at(3)),
                                 series.key(), series.value().to_number<double>(),
                                 event.at(4).as_bool()});
    }
  } catch (const std::exception&) {
    log("warning", "the model's Python process has sent a damaged log line or metric");
  }
}

std::string Instances::start(size_t index, std::shared_ptr<Process>& process) {
  process = std::make_shared<Process>(
      launch_, Process::Listener{[this](std::string_view line) { log("info", line); },
                                 [this](std::string_view line) { on_event(line); },
                                 [this] {
                                   const std::scoped_lock lock(mutex_);
                                   changed_.notify_all();
                                 }});
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_) fail<Error>("the model is being unloaded");
    instances_[index].process = process;
  }
  try {
    const Conversation talk{*process, dispatcher_, Clock::now() + launch_.start_timeout};
    const json::value greeting = talk.hold(json::array{"start", parse_json(launch_.setups[index])});
    if (const json::value* error = greeting.as_object().if_contains("error")) {
      throw LoadError(text_of(*error));
    }
    return json::serialize(greeting);
  } catch (const TimedOut&) {
    fail<LoadError>("its Python code did not finish loading within ",
                    std::chrono::duration<double>(launch_.start_timeout).count(), " s");
  }
}

void Instances::supervise(size_t index) {
  Instance& instance = instances_[index];
  for (std::chrono::milliseconds delay = 0ms;;) {
    std::shared_ptr<Process> process;  // Destroyed outside the lock, which its thread takes.
    std::optional<std::string> problem;
    std::string greeting;
    try {
      greeting = start(index, process);
    } catch (const std::exception& error) {
      problem = error.what();
      if (process) process->kill();
    }
    Lock lock(mutex_);
    instance.problem = problem;
    if (!problem) {
      if (greeting_.empty()) greeting_ = greeting;
      instance.is_started = instance.says_ready = true;
      instance.started = std::chrono::system_clock::now();
      ++instance.generation;
    }
    changed_.notify_all();
    freed_.notify_all();
    const auto began = Clock::now();
    if (!problem)
      attend(instance, lock, parse_json(greeting).as_object().contains("has_readiness"));
    instance.is_started = false;
    instance.process.reset();
    if (stopping_ || instance.generation == 0) return;
    // A process that a request has brought down starts again at once. One that fails by itself,
    // again and again, must not take a core for good.
    const bool is_unfit = problem || Clock::now() - began < kFirstRestartDelay;
    delay = is_unfit ? std::clamp(2 * delay, kFirstRestartDelay, kLongestRestartDelay) : 0ms;
    if (!problem) delay = std::min(delay, 4 * kFirstRestartDelay);
    lock.unlock();
    log("error", c10::str("instance ", index, problem ? " cannot start: " : " has ended: ",
                          problem ? *problem : process->fate(), "; starting it again"));
    process.reset();
    lock.lock();
    if (changed_.wait_for(lock, delay, [&] { return stopping_; })) return;
  }
}

// Returns when the process has ended, and nothing uses it.
void Instances::attend(Instance& instance, Lock& lock, bool has_readiness) {
  Process& process = *instance.process;
  const auto ask = [&](const char* order, Clock::duration limit) {
    instance.is_busy = true;
    lock.unlock();
    bool answer = false;
    try {
      answer = Conversation{process, dispatcher_, Clock::now() + limit}.hold(
                   json::array{order, nullptr}) == true;
    } catch (const std::exception& error) {
      log("warning", c10::str(order, "() has failed: ", error.what()));
      process.kill();
    }
    lock.lock();
    instance.is_busy = false;
    freed_.notify_all();
    return answer;
  };
  const auto is_over = [&] { return !instance.is_busy && (stopping_ || !process.is_alive()); };
  while (!is_over()) {
    if (has_readiness && !instance.is_busy) instance.says_ready = ask("is_ready", kReadinessLimit);
    changed_.wait_for(lock, kReadinessInterval, is_over);
  }
  if (process.is_alive()) ask("finalize", kFinalizeLimit);
}

Instances::Lease Instances::acquire(std::optional<size_t> index, Clock::time_point deadline) {
  Lock lock(mutex_);
  const std::span wanted = std::span(instances_).subspan(index.value_or(0), index ? 1 : count());
  while (true) {
    for (Instance& instance : wanted) {
      if (instance.is_busy || !instance.is_up()) continue;
      instance.is_busy = true;
      return {*instance.process, static_cast<size_t>(&instance - instances_.data()),
              instance.generation};
    }
    if (std::ranges::all_of(wanted, [](const auto& one) { return one.problem.has_value(); })) {
      fail<Overloaded>("the model's Python process cannot start again; the server's log says why");
    }
    if (stopping_ || dispatcher_.gives_up() || Clock::now() >= deadline) {
      fail<Overloaded>("the model's Python process is starting again; try again shortly");
    }
    freed_.wait_for(lock, 25ms);
  }
}

void Instances::release(const Lease& lease) {
  lease.process.trim();
  const std::scoped_lock lock(mutex_);
  instances_[lease.index].is_busy = false;
  freed_.notify_all();
  if (stopping_ || !lease.process.is_alive()) changed_.notify_all();
}

void Instances::stop() {
  const std::scoped_lock once(stop_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    for (const Instance& instance : instances_) {
      if (instance.process && !instance.is_started) instance.process->kill();
    }
    changed_.notify_all();
  }
  supervisors_.clear();
  std::error_code ignored;
  if (!launch_.scratch.empty()) std::filesystem::remove_all(launch_.scratch, ignored);
}

std::vector<Instances::Status> Instances::statuses() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Status> all;
  all.reserve(count());
  for (const Instance& instance : instances_) {
    const int id = instance.process ? instance.process->id() : 0;
    all.push_back({id, instance.is_up() && instance.says_ready,
                   resident_bytes_of(std::to_string(id)), instance.started});
  }
  return all;
}

bool Instances::is_ready() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(instances_,
                             [](const auto& one) { return one.is_up() && one.says_ready; });
}

}  // namespace jitney::serving
