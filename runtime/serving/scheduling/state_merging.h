// Concatenates the states of several sequences along their batch axes, so that one call makes a
// step of each.
#pragma once

#include <span>

#include "jitney/model.h"

namespace jitney::serving {

// How a model's state depends on the number of rows. The state's tuples and lists count as their
// members.
class StateLayout {
 public:
  // `states[i]` follows some calls with i + 1 rows. Returns std::nullopt unless each value has one
  // axis with that many rows, is that number, or is small and the same in all of them.
  static std::optional<StateLayout> find(std::span<const std::vector<c10::IValue>> states);

  // States can be merged if they have the same form. Empty if this one cannot be merged at all.
  [[nodiscard]] std::string form_of(const Model& stream, int64_t rows) const;

  // Makes one call for streams of the same form, whose rows `inputs` holds in order. If it throws,
  // no state has changed.
  [[nodiscard]] c10::IValue step(std::span<const Model* const> streams,
                                 std::span<const int64_t> rows, NamedValues inputs) const;

 private:
  struct Part {
    enum class Kind : uint8_t { rows, row_count, shared };
    Kind kind;
    int64_t axis = 0;
  };
  using Values = std::vector<c10::IValue>;

  static std::optional<Part> part_for(const Values& by_rows);
  [[nodiscard]] bool fits(const Values& values, int64_t rows) const;

  std::vector<Part> parts_;
};

}  // namespace jitney::serving
