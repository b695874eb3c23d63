#include "ops/kernels/isa/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace jitney::cpu {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"generic", "avx2", "avx512", "avx512_vnni"};

Isa choose_isa() {
  const char* cap = std::getenv("JITNEY_CPU");
  if (cap == nullptr || *cap == '\0') return supported_isa();
  const auto* name = std::ranges::find(kNames, cap);
  if (name == kNames.end()) {
    throw std::invalid_argument("JITNEY_CPU is '" + std::string(cap) +
                                "'; set it to generic, avx2, avx512 or avx512_vnni, or unset it");
  }
  return std::min(supported_isa(), static_cast<Isa>(name - kNames.begin()));
}

}  // namespace

std::string_view isa_name(Isa isa) { return kNames.at(static_cast<size_t>(isa)); }

Isa supported_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::generic;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  return __builtin_cpu_supports("avx512vnni") ? Isa::avx512_vnni : Isa::avx512;
#else
  return Isa::generic;
#endif
}

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace jitney::cpu
