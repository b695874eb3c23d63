// Finds an extension of x86-64 that a shared library uses and this processor lacks.
//
// AOTInductor compiles with -march=native, but records only the vector width that it chose. So the
// machine code itself is the only account of what a package needs.
#pragma once

#include <elf.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/kernels/isa/features.h"
#include "runtime/backends/aotinductor/instructions.h"

namespace jitney::aotinductor {

struct Opcodes {
  Instruction::Encoding encoding;
  int map;  // Or kAnyMap.
  int first = 0, last = 0xFF;
  std::optional<Instruction::Prefix> prefix = std::nullopt;
  std::optional<bool> wide = std::nullopt;

  static constexpr int kAnyMap = -1;

  [[nodiscard]] bool hold(const Instruction& found) const {
    return found.encoding == encoding && (map == kAnyMap || found.map == map) &&
           found.opcode >= first && found.opcode <= last && (!prefix || found.prefix == *prefix) &&
           (!wide || found.wide == *wide);
  }
};

struct Extension {
  std::string_view name;  // As cpu::features() has it.
  std::vector<Opcodes> opcodes;
};

// The extensions that a compiler uses for arithmetic, each with the opcodes that it introduced.
inline std::vector<Extension> known_extensions() {
  using enum Instruction::Encoding;
  using enum Instruction::Prefix;
  constexpr int kAny = Opcodes::kAnyMap;
  // clang-format off
  return {
      {"sse4_2", {{legacy, 2, 0x37, 0x37}, {legacy, 3, 0x60, 0x63}}},
      {"popcnt", {{legacy, 1, 0xB8, 0xB8, xF3}}},
      {"movbe", {{legacy, 2, 0xF0, 0xF1, none}, {legacy, 2, 0xF0, 0xF1, x66}}},
      {"abm", {{legacy, 1, 0xBD, 0xBD, xF3}}},
      {"adx", {{legacy, 2, 0xF6, 0xF6, x66}, {legacy, 2, 0xF6, 0xF6, xF3}}},
      {"sse4a", {{legacy, 1, 0x78, 0x79}, {legacy, 1, 0x2B, 0x2B, xF3},
                 {legacy, 1, 0x2B, 0x2B, xF2}}},
      {"avx", {{vex, kAny}}},
      {"f16c", {{vex, 2, 0x13, 0x13}, {vex, 3, 0x1D, 0x1D}}},
      {"fma", {{vex, 2, 0x96, 0x9F}, {vex, 2, 0xA6, 0xAF}, {vex, 2, 0xB6, 0xBF}}},
      {"avx2", {{vex, 2, 0x16, 0x16}, {vex, 2, 0x36, 0x36}, {vex, 2, 0x45, 0x47},
                {vex, 2, 0x58, 0x5A}, {vex, 2, 0x78, 0x79}, {vex, 2, 0x8C, 0x93},
                {vex, 3, 0x00, 0x02}, {vex, 3, 0x38, 0x39}, {vex, 3, 0x46, 0x46}}},
      {"bmi1", {{vex, 2, 0xF2, 0xF3}, {vex, 2, 0xF7, 0xF7, none}}},
      {"bmi2", {{vex, 2, 0xF5, 0xF6}, {vex, 2, 0xF7, 0xF7, x66},
                {vex, 2, 0xF7, 0xF7, xF3}, {vex, 2, 0xF7, 0xF7, xF2},
                {vex, 3, 0xF0, 0xF0}}},
      {"fma4", {{vex, 3, 0x5C, 0x5F}, {vex, 3, 0x68, 0x7F}}},
      {"xop", {{xop, kAny}, {vex, 3, 0x48, 0x49}}},
      {"gfni", {{legacy, 2, 0xCF, 0xCF}, {vex, 2, 0xCF, 0xCF}, {evex, 2, 0xCF, 0xCF},
                {legacy, 3, 0xCE, 0xCF}, {vex, 3, 0xCE, 0xCF}, {evex, 3, 0xCE, 0xCF}}},
      {"avx_vnni", {{vex, 2, 0x50, 0x53, x66}}},
      {"avx_vnni_int8", {{vex, 2, 0x50, 0x51, none}, {vex, 2, 0x50, 0x51, xF3},
                         {vex, 2, 0x50, 0x51, xF2}}},
      {"avx_vnni_int16", {{vex, 2, 0xD2, 0xD3}}},
      {"avx_ne_convert", {{vex, 2, 0x72, 0x72}, {vex, 2, 0xB0, 0xB1}}},
      {"avx_ifma", {{vex, 2, 0xB4, 0xB5}}},
      {"cmpccxadd", {{vex, 2, 0xE0, 0xEF}}},
      {"amx_tile", {{vex, 2, 0x49, 0x4B}}},
      {"amx_fp16", {{vex, 2, 0x5C, 0x5C, xF2}}},
      {"apx_f", {{legacy, 0, 0xD5, 0xD5}, {evex, 4}}},
      {"avx512f", {{evex, kAny}}},
      {"avx512_vnni", {{evex, 2, 0x50, 0x53, x66}}},
      {"avx512_bf16", {{evex, 2, 0x52, 0x52, xF3}, {evex, 2, 0x72, 0x72, xF3},
                       {evex, 2, 0x72, 0x72, xF2}}},
      {"avx512_fp16", {{evex, 5}, {evex, 6}, {evex, 3, 0x08, 0x0A, none},
                       {evex, 3, 0xC2, 0xC2}}},
      {"avx512ifma", {{evex, 2, 0xB4, 0xB5}}},
      {"avx512vbmi", {{evex, 2, 0x83, 0x83}, {evex, 2, 0x75, 0x75, x66, false},
                      {evex, 2, 0x7D, 0x7D, x66, false},
                      {evex, 2, 0x8D, 0x8D, x66, false}}},
      {"avx512_vbmi2", {{evex, 2, 0x62, 0x63}, {evex, 2, 0x70, 0x73, x66},
                        {evex, 3, 0x70, 0x73}}},
      {"avx512_bitalg", {{evex, 2, 0x54, 0x54}, {evex, 2, 0x8F, 0x8F}}},
      {"avx512_vpopcntdq", {{evex, 2, 0x55, 0x55}}},
      {"avx512_vp2intersect", {{evex, 2, 0x68, 0x68, xF2}}},
  };
  // clang-format on
}

// The executable sections of an ELF file. The loader is left to refuse a malformed one.
inline std::vector<std::string_view> code_sections(std::string_view library) {
  const auto part = [&](size_t offset, size_t size) {
    return library.substr(std::min(offset, library.size()), size);
  };
  Elf64_Ehdr header{};
  part(0, sizeof header).copy(reinterpret_cast<char*>(&header), sizeof header);
  std::vector<std::string_view> sections;
  for (size_t i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr section{};
    part(header.e_shoff + i * sizeof section, sizeof section)
        .copy(reinterpret_cast<char*>(&section), sizeof section);
    if ((section.sh_flags & SHF_EXECINSTR) != 0) {
      sections.push_back(part(section.sh_offset, section.sh_size));
    }
  }
  return sections;
}

// A compiler puts no data among x86-64 code, so each section can be decoded from start to end.
inline std::optional<std::string_view> missing_extension(std::string_view library) {
  std::vector<Extension> missing = known_extensions();
  std::erase_if(missing,
                [](const Extension& extension) { return cpu::has_feature(extension.name); });
  for (std::string_view code : code_sections(library)) {
    while (!code.empty()) {
      const Instruction found = InstructionDecoder::decode(code);
      for (const Extension& extension : missing) {
        const auto hold = [&](const Opcodes& opcodes) { return opcodes.hold(found); };
        if (std::ranges::any_of(extension.opcodes, hold)) return extension.name;
      }
      code.remove_prefix(std::min(found.length, code.size()));
    }
  }
  return std::nullopt;
}

}  // namespace jitney::aotinductor
