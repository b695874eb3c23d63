// One budget of threads for all model calls in the process.
//
// A call runs on its caller's thread. It uses up to at::get_num_threads() threads in all, but takes
// only its share of what other calls have left, so concurrent callers do not oversubscribe the
// cores.
#pragma once

#include "jitney/ops.h"

namespace jitney {

// By default, the number of cores that the process's affinity mask and cgroup quota allow.
JITNEY_API int thread_budget();

// Applies from the next call on. Throws Error unless `threads` is at least 1.
JITNEY_API void set_thread_budget(int threads);

}  // namespace jitney
