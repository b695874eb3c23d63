// Which instruction set the kernels use.
#pragma once

#include <cstdint>
#include <string_view>

namespace jitney::cpu {

// Each instruction set includes the earlier ones. The names are the values of JITNEY_CPU.
enum class Isa : uint8_t { generic, avx2, avx512, avx512_vnni };

std::string_view isa_name(Isa isa);

// The best instruction set that this CPU and operating system support.
Isa supported_isa();

// supported_isa(), capped by the environment variable JITNEY_CPU, which is read once. Throws
// std::invalid_argument if its value is not the name of an instruction set.
Isa active_isa();

// Calls the variant of a kernel for `isa`. A kernel is a struct with `template <Isa> static void
// run(...)`. Its source file is compiled once for each instruction set, and defines that
// specialisation. Only a kernel that declares kUsesVnni has an avx512_vnni variant.
template <class Kernel, class... Args>
void dispatch([[maybe_unused]] Isa isa, const Args&... args) {
#ifdef __x86_64__
  if constexpr (requires { Kernel::kUsesVnni; }) {
    if (isa == Isa::avx512_vnni) return Kernel::template run<Isa::avx512_vnni>(args...);
  }
  if (isa >= Isa::avx512) return Kernel::template run<Isa::avx512>(args...);
  if (isa == Isa::avx2) return Kernel::template run<Isa::avx2>(args...);
#endif
  Kernel::template run<Isa::generic>(args...);
}

}  // namespace jitney::cpu
