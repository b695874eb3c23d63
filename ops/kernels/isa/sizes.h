// Integer arithmetic on sizes, for host code, CPU kernels and CUDA kernels.
#pragma once

#include <cstdint>

namespace jitney {

// Always inlined, since the linker could otherwise keep a copy that was compiled for an
// instruction set which this CPU lacks. nvcc lets device code call constexpr functions.
[[gnu::always_inline]] constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
[[gnu::always_inline]] constexpr int64_t round_up(int64_t a, int64_t b) {
  return ceil_div(a, b) * b;
}

}  // namespace jitney
