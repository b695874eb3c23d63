// Turns torch's messages about TorchScript into ones that name the cause and the fix.
#pragma once

#include <exception>
#include <string>

namespace jitney::torchscript {

// Why torch::jit::load failed.
std::string explain_load_failure(const std::exception& error);

// Why a call failed, without the interpreter's tracebacks.
std::string cause_of(const std::exception& error);

}  // namespace jitney::torchscript
