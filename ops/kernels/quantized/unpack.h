// Unpacks weight codes from a tile.
#pragma once

#include "ops/kernels/isa/simd.h"
#include "ops/kernels/quantized/kernel.h"

namespace jitney::JITNEY_ISA {

// A quad is four consecutive values of K, which is what the CPU's dot-product instructions take.
constexpr int kQuads = quantized::kChunk / 4;
constexpr int kVectorsPerLine = quantized::kLineBytes / kVectorBytes;

// Returns the stored, unsigned codes of one quad for a vector of output channels. `tile` points at
// those channels in the tile's first line. The bit width is split into planes of 8, 4, 2 and 1
// bits; the widest plane comes first and holds the lowest bits.
template <int Bits, int Quad>
JITNEY_INLINE U8 unpack_quad(const uint8_t* tile) {
  U16 codes{};
  unrolled<4>([&](auto index) JITNEY_LAMBDA {
    constexpr int kPlane = 8 >> index();
    if constexpr ((Bits & kPlane) != 0) {
      constexpr int kBelow = Bits & ~(2 * kPlane - 1);  // The wider planes' lines, and their bits.
      constexpr int kShift = Quad * kPlane % 8 - kBelow;
      constexpr uint16_t kMask = (((1 << kPlane) - 1) << kBelow) * 0x101;
      const U16 line = load<U16>(tile + (kBelow + Quad * kPlane / 8) * quantized::kLineBytes);
      codes |= (kShift >= 0 ? line >> (kShift & 7) : line << (-kShift & 7)) & kMask;
    }
  });
  return bits_as<U8>(codes);
}

}  // namespace jitney::JITNEY_ISA
