#include "ops/kernels/isa/features.h"

#include <algorithm>
#include <array>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace jitney::cpu {
namespace {

#if defined(__x86_64__)

enum CpuidRegister : uint8_t { eax, ebx, ecx, edx };

// The bits of XCR0 with which the operating system says that it saves a set of registers.
constexpr unsigned kYmm = 0x6, kZmm = 0xE6, kTiles = 0x60000, kApx = 0x80000;
constexpr unsigned kExtendedLeaf = 0x80000001;

struct Feature {
  std::string_view name;
  unsigned leaf, subleaf;
  CpuidRegister word;
  int bit;
  unsigned registers = 0;

  [[nodiscard]] bool is_reported() const {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(leaf, subleaf, &words[eax], &words[ebx], &words[ecx], &words[edx]);
    return (words[word] >> bit & 1) != 0;
  }

  [[nodiscard]] bool is_present() const {
    if (!is_reported()) return false;
    if (registers == 0) return true;
    if (!Feature{"osxsave", 1, 0, ecx, 27}.is_reported()) return false;
    unsigned enabled = 0;
    asm volatile("xgetbv" : "=a"(enabled) : "c"(0) : "edx");
    return (enabled & registers) == registers;
  }
};

// clang-format off
constexpr Feature kFeatures[] = {
    {"sse", 1, 0, edx, 25},                       {"sse2", 1, 0, edx, 26},
    {"ssse3", 1, 0, ecx, 9},                      {"sse4_1", 1, 0, ecx, 19},
    {"sse4_2", 1, 0, ecx, 20},                    {"sse4a", kExtendedLeaf, 0, ecx, 6},
    {"popcnt", 1, 0, ecx, 23},                    {"movbe", 1, 0, ecx, 22},
    {"abm", kExtendedLeaf, 0, ecx, 5},            {"adx", 7, 0, ebx, 19},
    {"bmi1", 7, 0, ebx, 3},                       {"bmi2", 7, 0, ebx, 8},
    {"gfni", 7, 0, ecx, 8},                       {"cmpccxadd", 7, 1, eax, 7},
    {"avx", 1, 0, ecx, 28, kYmm},                 {"avx2", 7, 0, ebx, 5, kYmm},
    {"f16c", 1, 0, ecx, 29, kYmm},                {"fma", 1, 0, ecx, 12, kYmm},
    {"fma4", kExtendedLeaf, 0, ecx, 16, kYmm},    {"xop", kExtendedLeaf, 0, ecx, 11, kYmm},
    {"avx_vnni", 7, 1, eax, 4, kYmm},             {"avx_ifma", 7, 1, eax, 23, kYmm},
    {"avx_vnni_int8", 7, 1, edx, 4, kYmm},        {"avx_vnni_int16", 7, 1, edx, 10, kYmm},
    {"avx_ne_convert", 7, 1, edx, 5, kYmm},       {"apx_f", 7, 1, edx, 21, kApx},
    {"avx512f", 7, 0, ebx, 16, kZmm},             {"avx512dq", 7, 0, ebx, 17, kZmm},
    {"avx512ifma", 7, 0, ebx, 21, kZmm},          {"avx512pf", 7, 0, ebx, 26, kZmm},
    {"avx512er", 7, 0, ebx, 27, kZmm},            {"avx512cd", 7, 0, ebx, 28, kZmm},
    {"avx512bw", 7, 0, ebx, 30, kZmm},            {"avx512vl", 7, 0, ebx, 31, kZmm},
    {"avx512vbmi", 7, 0, ecx, 1, kZmm},           {"avx512_vbmi2", 7, 0, ecx, 6, kZmm},
    {"avx512_vnni", 7, 0, ecx, 11, kZmm},         {"avx512_bitalg", 7, 0, ecx, 12, kZmm},
    {"avx512_vpopcntdq", 7, 0, ecx, 14, kZmm},    {"avx512_4vnniw", 7, 0, edx, 2, kZmm},
    {"avx512_4fmaps", 7, 0, edx, 3, kZmm},        {"avx512_vp2intersect", 7, 0, edx, 8, kZmm},
    {"avx512_fp16", 7, 0, edx, 23, kZmm},         {"avx512_bf16", 7, 1, eax, 5, kZmm},
    {"amx_bf16", 7, 0, edx, 22, kTiles},          {"amx_tile", 7, 0, edx, 24, kTiles},
    {"amx_int8", 7, 0, edx, 25, kTiles},          {"amx_fp16", 7, 1, eax, 21, kTiles}};
// clang-format on

#elif defined(__aarch64__)

// A bit of the kernel's hardware capabilities. Older headers do not name the newer bits.
struct Feature {
  std::string_view name;
  unsigned word;
  int bit;

  [[nodiscard]] bool is_present() const { return (getauxval(word) >> bit & 1) != 0; }
};

// clang-format off
constexpr Feature kFeatures[] = {
    {"asimd", AT_HWCAP, 1},      {"asimdhp", AT_HWCAP, 10},    {"asimdrdm", AT_HWCAP, 12},
    {"asimddp", AT_HWCAP, 20},   {"sve", AT_HWCAP, 22},        {"asimdfhm", AT_HWCAP, 23},
    {"sve2", AT_HWCAP2, 1},      {"sveaes", AT_HWCAP2, 2},     {"svepmull", AT_HWCAP2, 3},
    {"svebitperm", AT_HWCAP2, 4}, {"svesha3", AT_HWCAP2, 5},   {"svesm4", AT_HWCAP2, 6},
    {"svei8mm", AT_HWCAP2, 9},   {"svef32mm", AT_HWCAP2, 10},  {"svef64mm", AT_HWCAP2, 11},
    {"svebf16", AT_HWCAP2, 12},  {"i8mm", AT_HWCAP2, 13},      {"bf16", AT_HWCAP2, 14},
    {"sveebf16", AT_HWCAP2, 33}, {"sve2p1", AT_HWCAP2, 36},    {"sveb16b16", AT_HWCAP2, 43}};
// clang-format on

#endif

}  // namespace

const std::vector<std::string_view>& features() {
  static const std::vector<std::string_view> present = [] {
    std::vector<std::string_view> names;
#if defined(__x86_64__) || defined(__aarch64__)
    for (const Feature& feature : kFeatures) {
      if (feature.is_present()) names.push_back(feature.name);
    }
#endif
    return names;
  }();
  return present;
}

bool has_feature(std::string_view name) { return std::ranges::count(features(), name) > 0; }

}  // namespace jitney::cpu
