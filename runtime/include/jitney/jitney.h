// Everything that jitney offers to C++. Link the CMake target jitney::jitney.
#pragma once

#include "jitney/batcher.h"
#include "jitney/error.h"
#include "jitney/model.h"
#include "jitney/ops.h"
#include "jitney/program.h"
#include "jitney/server.h"
#include "jitney/signature.h"
#include "jitney/threads.h"
