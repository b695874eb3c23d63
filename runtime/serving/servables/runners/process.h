// A child process that runs users' Python; python/jitney_worker/channel.py is its other end.
//
// The two take turns. The sender writes arrays and then a JSON message into one block of shared
// memory, and sends the message's offset and size over a socket. The receiver copies what it needs
// before it answers. Log lines and metrics come at any time, through pipes of their own.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <thread>

#include "runtime/common/json.h"
#include "runtime/serving/scheduling/job.h"
#include "runtime/serving/servables/runners/blueprint.h"

namespace jitney::serving {

// Closes a file descriptor.
class Descriptor {
 public:
  // Takes the result of the call that opens it. Throws Error if that failed.
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

// One thread at a time may send and receive. Any thread may call the rest.
class Process {
 public:
  // Called on the process's own thread. They must not throw.
  struct Listener {
    std::function<void(std::string_view line)> on_output, on_event;
    std::function<void()> on_exit;
  };

  // Throws Error.
  Process(const Launch& launch, Listener listener);
  ~Process() { kill(); }

  // Returns how the next message refers to these arrays. Throws Error.
  json::array write_arrays(const NamedValues& values);
  // These throw Error if the process has ended, and receive() throws TimedOut at the deadline.
  void send(const json::value& message);
  json::value receive(std::optional<Clock::time_point> deadline);
  // Copies the arrays that the last message refers to. Throws std::exception.
  [[nodiscard]] NamedValues read_arrays(const json::array& references) const;
  // Returns the memory that large messages took to the system.
  void trim();

  // Also kills the processes that it started.
  void kill();
  // Waits until its last output has been read, or the time has passed.
  void wait(Clock::duration limit) const { std::ignore = fate_.wait_for(limit); }
  [[nodiscard]] bool is_alive() const { return is_alive_; }
  // As in "it was killed by signal 9". Waits for the process to end.
  [[nodiscard]] const std::string& fate() const { return fate_.get(); }
  [[nodiscard]] int id() const { return id_; }

 private:
  struct Unmap {
    void operator()(char* memory) const;
  };

  char* claim(size_t bytes);
  [[nodiscard]] std::string_view span(uint64_t offset, uint64_t size) const;
  [[noreturn]] void report_end();
  std::string watch(const Descriptor& output, const Descriptor& events);

  Listener listener_;
  std::optional<Descriptor> socket_;
  std::unique_ptr<char, Unmap> memory_;
  size_t used_ = 0, most_used_ = 0;
  std::mutex reaping_;  // Keeps a signal from reaching another process that has got the same id.
  bool is_reaped_ = false;
  int id_ = 0;
  std::atomic<bool> is_alive_ = true;
  std::shared_future<std::string> fate_;
  // It starts the process, since the kernel kills that when the thread that started it ends.
  std::jthread watcher_;
};

}  // namespace jitney::serving
