#include "ops/kernels/isa/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "ops/kernels/isa/features.h"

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
  const auto has_all = [](std::initializer_list<std::string_view> names) {
    return std::ranges::all_of(names, has_feature);
  };
  if (!has_all({"avx2", "fma", "f16c"})) return Isa::generic;
  if (!has_all({"avx512f", "avx512bw", "avx512dq", "avx512vl"})) return Isa::avx2;
  return has_feature("avx512_vnni") ? Isa::avx512_vnni : Isa::avx512;
}

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace jitney::cpu
