// One order to a Python process, and the questions that it asks the server before it answers.
#pragma once

#include "runtime/serving/servables/runners/dispatcher.h"
#include "runtime/serving/servables/runners/process.h"

namespace jitney::serving {

struct Conversation {
  // Sends the order, and returns the answer. Throws if the process has ended or cannot be
  // understood, and then it must not be used again.
  json::value hold(const json::value& order) const;

  Process& process;
  Dispatcher& dispatcher;
  std::optional<Clock::time_point> deadline = std::nullopt;
  // The requests that the process is working on. It may call other models only if there are any.
  std::vector<const Call*> calls = {};
};

// Reads the outputs or the error of one request from the process's last message.
Outcome read_outcome(const Process& process, const json::object& answer);

}  // namespace jitney::serving
