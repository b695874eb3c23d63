// How the engine declines an operation, which its host then runs.
#pragma once

namespace jitney::engine {

// Arguments that the host would reject are refused too, so that the user sees the host's error.
struct Refusal {
  const char* reason;  // A string literal. It completes "Runs in torch, because ...".
};

constexpr const char* kInvalidArguments = "the engine does not take these arguments";

inline void require(bool condition, const char* reason = kInvalidArguments) {
  if (!condition) throw Refusal{reason};  // NOLINT(bugprone-std-exception-baseclass)
}

}  // namespace jitney::engine
