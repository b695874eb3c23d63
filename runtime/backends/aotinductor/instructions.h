// Divides x86-64 machine code into instructions. Only lengths and opcodes are decoded, by the
// encodings in Intel's Software Developer's Manual, volume 2, chapter 2 and appendix A.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace jitney::aotinductor {

struct Instruction {
  enum class Encoding : uint8_t { legacy, vex, evex, xop };
  // The prefix that is part of an opcode, in the order of VEX's field pp.
  enum class Prefix : uint8_t { none, x66, xF3, xF2 };

  Encoding encoding = Encoding::legacy;
  Prefix prefix = Prefix::none;
  int map = 0;  // The opcode's table: 0 for one byte, 1 for 0F, 2 for 0F38, 3 for 0F3A and so on.
  int opcode = 0;
  bool wide = false;  // The bit W, which doubles the size of an operand or an element.
  size_t length = 0;
};

// Reads the instruction at the start of some code. Bytes past its end count as zeros.
class InstructionDecoder {
 public:
  static Instruction decode(std::string_view code) {
    InstructionDecoder decoder(code);
    decoder.read_prefixes();
    decoder.read_opcode();
    decoder.skip_operands();
    return decoder.found_;
  }

 private:
  using Encoding = Instruction::Encoding;
  using Prefix = Instruction::Prefix;

  // What follows each opcode. A capital letter, and m, begin with a ModRM byte. The immediate has
  // one byte (b), two (w), three (e), four (d), two or four (z), up to eight (v), or an address
  // (a). S and T are groups in which only TEST has an immediate, as for B and Z.
  static constexpr std::string_view kOneByteMap =
      "mmmmbz..mmmmbz.."
      "mmmmbz..mmmmbz.."
      "mmmmbz..mmmmbz.."
      "mmmmbz..mmmmbz.."
      "................"
      "................"
      "...m....zZbB...."
      "bbbbbbbbbbbbbbbb"
      "BZBBmmmmmmmmmmmm"
      "................"
      "aaaa....bz......"
      "bbbbbbbbvvvvvvvv"
      "BBw...BZe.w..b.."
      "mmmm....mmmmmmmm"
      "bbbbbbbbdd.b...."
      "......ST......mm";
  static constexpr std::string_view kTwoByteMap =
      "mmmm.........m.B"
      "mmmmmmmmmmmmmmmm"
      "mmmmmmmmmmmmmmmm"
      "................"
      "mmmmmmmmmmmmmmmm"
      "mmmmmmmmmmmmmmmm"
      "mmmmmmmmmmmmmmmm"
      "BBBBmmm.mmmmmmmm"
      "dddddddddddddddd"
      "mmmmmmmmmmmmmmmm"
      "...mBmmm...mBmmm"
      "mmmmmmmmmmBmmmmm"
      "mmBmBBBm........"
      "mmmmmmmmmmmmmmmm"
      "mmmmmmmmmmmmmmmm"
      "mmmmmmmmmmmmmmmm";
  static_assert(kOneByteMap.size() == 256 && kTwoByteMap.size() == 256);

  explicit InstructionDecoder(std::string_view code) : code_(code) {}

  [[nodiscard]] int peek() const {
    return found_.length < code_.size() ? static_cast<uint8_t>(code_[found_.length]) : 0;
  }
  int next() {
    const int byte = peek();
    ++found_.length;
    return byte;
  }

  void read_prefixes() {
    constexpr std::string_view kPrefixes = "\x26\x2E\x36\x3E\x64\x65\x66\x67\xF0\xF2\xF3";
    while (kPrefixes.find(static_cast<char>(peek())) != std::string_view::npos) {
      const int byte = next();
      short_operand_ |= byte == 0x66;
      short_address_ |= byte == 0x67;
      if (byte == 0x66 && found_.prefix == Prefix::none) found_.prefix = Prefix::x66;
      if (byte >= 0xF2) found_.prefix = byte == 0xF3 ? Prefix::xF3 : Prefix::xF2;
    }
    if ((peek() & 0xF0) == 0x40) found_.wide = (next() & 8) != 0;  // REX, with its bit W.
  }

  void read_opcode() {
    const int first = next();
    const bool xop = first == 0x8F && (peek() & 0x1F) >= 8;  // Otherwise it is POP.
    if (first == 0xC4 || first == 0xC5 || first == 0x62 || xop) {
      found_.encoding = xop ? Encoding::xop : first == 0x62 ? Encoding::evex : Encoding::vex;
      found_.map = first == 0xC5 ? 1 : next() & (first == 0x62 ? 0x07 : 0x1F);
      found_.wide = first != 0xC5 && (peek() & 0x80) != 0;
      found_.prefix = static_cast<Prefix>(next() & 3);
      if (first == 0x62) next();
    } else if (first == 0x0F) {
      found_.map = peek() == 0x38 ? 2 : peek() == 0x3A ? 3 : 1;
      if (found_.map > 1) next();
    } else {
      found_.opcode = first;
      return;
    }
    found_.opcode = next();
  }

  [[nodiscard]] char operand_form() const {
    const bool legacy = found_.encoding == Encoding::legacy;
    if (found_.map == 0) return kOneByteMap[found_.opcode];
    if (found_.map == 1 && legacy && found_.opcode == 0x78 && found_.prefix != Prefix::none) {
      return 'W';  // AMD's EXTRQ and INSERTQ.
    }
    if (found_.map == 1) return kTwoByteMap[found_.opcode];
    return found_.map == 3 || found_.map == 8 ? 'B' : found_.map == 10 ? 'D' : 'm';
  }

  void skip_operands() {
    char form = operand_form();
    if (form == 'm' || (form >= 'A' && form <= 'Z')) {
      const int modrm = next();
      const int mod = modrm >> 6;
      const int base = mod != 3 && (modrm & 7) == 4 ? next() & 7 : modrm & 7;
      found_.length += mod == 1 ? 1 : mod == 2 || (mod == 0 && base == 5) ? 4 : 0;
      if (form == 'S' || form == 'T') form = (modrm & 0x30) != 0 ? 'm' : form == 'S' ? 'B' : 'Z';
    }
    found_.length += immediate_bytes(static_cast<char>(form | 0x20));  // In lower case.
  }

  [[nodiscard]] size_t immediate_bytes(char form) const {
    const size_t usual = short_operand_ && !found_.wide ? 2 : 4;
    if (form == 'z' || form == 'v') return form == 'v' && found_.wide ? 8 : usual;
    if (form == 'a') return short_address_ ? 4 : 8;
    const size_t place = std::string_view("bwed").find(form);
    return place == std::string_view::npos ? 0 : place + 1;
  }

  std::string_view code_;
  Instruction found_;
  bool short_operand_ = false, short_address_ = false;
};

}  // namespace jitney::aotinductor
