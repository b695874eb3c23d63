// The instruction set extensions that this CPU has and the operating system has enabled.
#pragma once

#include <string_view>
#include <vector>

namespace jitney::cpu {

// Lists the extensions that compilers use for arithmetic, by Linux's names, such as "avx512_vnni".
// Optimized folders store these names. JITNEY_CPU has no effect here.
const std::vector<std::string_view>& features();

// False for a name that jitney does not know.
bool has_feature(std::string_view name);

}  // namespace jitney::cpu
