#pragma once

#include <map>
#include <mutex>
#include <sstream>
#include <string>

namespace jitney::serving {

// The metrics that users' Python defines. All instances of all models add to the same series.
class CustomMetrics {
 public:
  // The texts are in Prometheus's format already. `series` has the name and the labels.
  struct Update {
    std::string family, type, help, series;
    double value;
    bool adds;
  };

  // Ignores a new series past the limit, and one whose family has another type.
  void apply(const Update& update) {
    const std::scoped_lock lock(mutex_);
    if (series_ >= kMaxSeries && !families_.contains(update.family)) return;
    Family& family = families_.try_emplace(update.family, update.type, update.help).first->second;
    if (family.type != update.type) return;
    if (series_ >= kMaxSeries && !family.values.contains(update.series)) return;
    const auto [entry, is_new] = family.values.try_emplace(update.series, 0.0);
    if (is_new) family.order.push_back(entry), ++series_;
    entry->second = update.value + (update.adds ? entry->second : 0);
  }

  [[nodiscard]] std::string text() const {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    out.precision(15);
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, family] : families_) {
      out << "# HELP " << name << ' ' << family.help << "\n# TYPE " << name << ' ' << family.type;
      for (const auto& entry : family.order) out << '\n' << entry->first << ' ' << entry->second;
      out << '\n';
    }
    return out.str();
  }

 private:
  static constexpr size_t kMaxSeries = 10'000;

  struct Family {
    Family(std::string kind, std::string text) : type(std::move(kind)), help(std::move(text)) {}

    std::string type, help;
    std::map<std::string, double> values;
    // A histogram's buckets must be listed in the order in which they were made.
    std::vector<std::map<std::string, double>::const_iterator> order;
  };

  mutable std::mutex mutex_;
  std::map<std::string, Family> families_;
  size_t series_ = 0;
};

}  // namespace jitney::serving
