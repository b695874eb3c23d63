// Which instruction set the kernels use.
#pragma once

#include <cstdint>
#include <string_view>

namespace jitney::cpu {

// Each one implies those before it. The names are the values of JITNEY_CPU.
enum class Isa : uint8_t { generic, avx2, avx512, avx512_vnni };

std::string_view isa_name(Isa isa);

// The best that this CPU and operating system support.
Isa supported_isa();

// supported_isa(), capped by JITNEY_CPU. Read once. Throws if JITNEY_CPU names none.
Isa active_isa();

// A kernel is a struct with `template <Isa> static void run(...)`, which the kernel's source
// file specialises for the instruction set that it is being compiled for.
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
