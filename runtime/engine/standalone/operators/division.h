// Python's and torch's division and remainder, which round towards minus infinity.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

namespace jitney::engine::standalone {

// For integers, `b` is not zero.
template <class T>
T floor_remainder(T a, T b) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    rest = b == T(-1) && std::is_signed_v<T> ? 0 : a % b;
  } else {
    rest = std::fmod(a, b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T truncated_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == T(-1) && std::is_signed_v<T> ? static_cast<T>(0 - static_cast<uint64_t>(a)) : a / b;
  } else {
    return std::trunc(a / b);
  }
}

template <class T>
T floor_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return truncated_quotient(a, b) - (floor_remainder(a, b) != 0 && (a < 0) != (b < 0) ? 1 : 0);
  } else {
    if (b == 0) return a / b;
    const T rest = std::fmod(a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    if (quotient == 0) return std::copysign(T{0}, a / b);
    return std::floor(quotient) + (quotient - std::floor(quotient) > T{0.5} ? 1 : 0);
  }
}

}  // namespace jitney::engine::standalone
