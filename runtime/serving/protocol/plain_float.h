// Reads the numbers that fill most JSON requests, faster than std::from_chars, which must find
// the nearest double.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace jitney::protocol {

// Appends the digits at `at` to `value`, which may wrap round, and returns their end.
inline const char* append_digits(const char* at, const char* end, uint64_t& value) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kEachByte = 0x0101010101010101;
  for (uint64_t x = 0; end - at >= 8; at += 8) {
    std::memcpy(&x, at, 8);
    x ^= '0' * kEachByte;
    if (((x | (x + 6 * kEachByte)) & 0xF0 * kEachByte) != 0) break;
    // Each step joins neighbouring groups of 1, 2 and 4 digits.
    x = (x * 10 + (x >> 8)) & 0x00FF00FF00FF00FF;
    x = (x * 100 + (x >> 16)) & 0x0000FFFF0000FFFF;
    value = value * 100'000'000 + static_cast<uint32_t>(x * 10'000 + (x >> 32));
  }
  for (; at != end && *at >= '0' && *at <= '9'; ++at) value = value * 10 + (*at - '0');
  return at;
}

// Reads a JSON number without an exponent, such as -0.25, and returns its end. The result is that
// of rounding to a double and then to a float. Returns null for other text, for more than 19
// digits, and for the rare number that is too near the middle of two floats to tell.
inline const char* read_plain_float(const char* at, const char* end, float& value) {
  constexpr int kMaxDigits = 19;
  static constexpr auto kPowersOfTen = [] {
    std::array<double, kMaxDigits + 1> powers{1};
    for (int i = 1; i <= kMaxDigits; ++i) powers[i] = 10 * powers[i - 1];
    return powers;
  }();
  const bool is_negative = at != end && *at == '-';
  const char* first = at + (is_negative ? 1 : 0);
  uint64_t digits = 0;
  at = append_digits(first, end, digits);
  if (at == first || at == end || (*first == '0' && at != first + 1)) return nullptr;
  const int64_t whole = *first == '0' ? 0 : at - first;
  int64_t decimals = 0;
  if (*at == '.') {
    const char* fraction = at + 1;
    at = append_digits(fraction, end, digits);
    decimals = at - fraction;
    if (decimals == 0 || at == end) return nullptr;
  }
  if (whole + decimals > kMaxDigits || *at == 'e' || *at == 'E') return nullptr;
  // Two roundings leave this within 4 units in the last place of the nearest double. A float drops
  // 29 bits, so that changes it only near a tie.
  const double near = static_cast<double>(digits) / kPowersOfTen[decimals];
  constexpr uint64_t kTie = 1 << 28, kDoubt = 4;
  const auto bits = std::bit_cast<uint64_t>(near);
  if ((bits - kTie + kDoubt) % (2 * kTie) <= 2 * kDoubt) return nullptr;
  // The sign is as good as random, so it takes no branch.
  value = static_cast<float>(std::bit_cast<double>(bits | uint64_t{is_negative} << 63));
  return at;
}

}  // namespace jitney::protocol
