#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace jitney::serving {

// A copy-on-write value: each reader keeps a consistent version while writers replace it.
template <class T>
class Snapshot {
 public:
  [[nodiscard]] std::shared_ptr<const T> read() const {
    const std::scoped_lock lock(pointer_mutex_);
    return value_;
  }

  // Applies `change` to a copy, which then takes the value's place.
  template <class F>
  void update(const F& change) {
    std::shared_ptr<const T> old;  // Declared first, so that it is destroyed outside the locks.
    const std::scoped_lock one_writer(writer_mutex_);
    const auto copy = std::make_shared<T>(*read());
    change(*copy);
    const std::scoped_lock lock(pointer_mutex_);
    old = std::exchange(value_, copy);
  }

 private:
  mutable std::mutex pointer_mutex_;
  std::mutex writer_mutex_;
  std::shared_ptr<const T> value_ = std::make_shared<T>();
};

}  // namespace jitney::serving
