#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

namespace jitney::serving {

// Lets the requests of each sequence begin one at a time, in the order of their arrival.
class Turns {
 public:
  // Calls `begin` now, or from the leave() that ends the turn before it. It must not throw.
  void enter(const std::string& sequence, std::function<void()> begin) {
    {
      const std::scoped_lock lock(mutex_);
      const auto [entry, is_first] = waiting_.try_emplace(sequence);
      if (!is_first) return entry->second.push_back(std::move(begin));
    }
    begin();
  }

  void leave(const std::string& sequence) {
    std::unique_lock lock(mutex_);
    const auto entry = waiting_.find(sequence);
    if (entry->second.empty()) {
      waiting_.erase(entry);
      return;
    }
    const std::function<void()> next = std::move(entry->second.front());
    entry->second.pop_front();
    lock.unlock();
    next();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::deque<std::function<void()>>> waiting_;
};

}  // namespace jitney::serving
