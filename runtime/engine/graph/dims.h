// A short list of sizes, strides or axes, stored inline.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>

#include "runtime/engine/graph/refusal.h"

namespace jitney::engine {

class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }
  static Dims filled(int count, int64_t value) {
    Dims dims;
    while (dims.size() < count) dims.push_back(value);
    return dims;
  }
  // 0, 1, ..., count - 1
  static Dims axes(int count) {
    Dims dims;
    while (dims.size() < count) dims.push_back(dims.size());
    return dims;
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  // A negative index counts from the end.
  int64_t& operator[](int64_t i) { return values_[i < 0 ? i + size_ : i]; }
  int64_t operator[](int64_t i) const { return values_[i < 0 ? i + size_ : i]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return begin() + size_; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return begin() + size_; }
  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

  void push_back(int64_t value) {
    require(size_ < kMaxRank, "a tensor has more than 8 dimensions");
    values_[size_++] = value;
  }

  [[nodiscard]] int64_t product() const {
    int64_t result = 1;
    for (const int64_t value : *this) {
      require(!__builtin_mul_overflow(result, value, &result), "a tensor is too large");
    }
    return result;
  }
  [[nodiscard]] Dims first(int64_t count) const { return {begin(), begin() + count}; }
  [[nodiscard]] Dims last(int64_t count) const { return {end() - count, end()}; }
  [[nodiscard]] Dims from(int64_t index) const { return {begin() + index, end()}; }
  [[nodiscard]] Dims with(int64_t index, int64_t value) const {
    Dims dims = *this;
    dims[index] = value;
    return dims;
  }
  [[nodiscard]] Dims without(int64_t index) const { return first(index) + from(index + 1); }
  // Element i of the result is element order[i].
  [[nodiscard]] Dims permuted(const Dims& order) const {
    Dims dims;
    for (const int64_t axis : order) dims.push_back((*this)[axis]);
    return dims;
  }
  // Concatenates.
  Dims operator+(const Dims& other) const {
    Dims dims = *this;
    for (const int64_t value : other) dims.push_back(value);
    return dims;
  }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

// The strides of a dense tensor whose axes lie in memory in `order`, outermost first.
inline Dims dense_strides(const Dims& sizes, const Dims& order) {
  Dims strides = sizes;
  int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= sizes[order[i]];
  }
  return strides;
}

inline Dims contiguous_strides(const Dims& sizes) {
  return dense_strides(sizes, Dims::axes(sizes.size()));
}

// Whether two lists of strides agree on every axis that is longer than 1.
inline bool same_strides(const Dims& sizes, const Dims& a, const Dims& b) {
  for (int axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

// The order of axes that moves `axis` to the end.
inline Dims order_with_last(int rank, int64_t axis) {
  return Dims::axes(rank).without(axis) + Dims{axis};
}

inline Dims inverse_order(const Dims& order) {
  Dims inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return inverse;
}

}  // namespace jitney::engine
