// One budget of threads for all model calls in the process.
//
// A call runs on its caller's thread. It adds helpers, up to at::get_num_threads() in all, only
// from its share of what other calls have left, so many callers do not each start a full team.
#pragma once

#include "jitney/ops.h"

namespace jitney {

// By default, the cores that the process may use: its affinity mask and its cgroup's quota.
JITNEY_API int thread_budget();

// Applies from the next call on. Throws Error unless `threads` is at least 1.
JITNEY_API void set_thread_budget(int threads);

}  // namespace jitney
