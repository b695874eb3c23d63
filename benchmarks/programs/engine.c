#include <jitney/engine.h>

#include "timing.h"

static jitney_stream* stream;
static jitney_tensor x = {.dtype = JITNEY_FLOAT32, .data = input, .bytes = sizeof input};
static jitney_tensor y = {.data = output, .bytes = sizeof output};

static void call(void) {
  if (jitney_run(stream, &x, 1, &y, 1)) exit(puts(jitney_error_message()));
}

int main(int argc, char** argv) {
  make_input(argc, argv);
  for (x.rank = 0; x.rank < rank; ++x.rank) x.shape[x.rank] = shape[x.rank];
  jitney_model* model;
  if (jitney_model_load(argv[1], &model) || jitney_stream_create(model, 1, &stream)) {
    return puts(jitney_error_message());
  }
  time_calls(call, atoi(argv[2]));
}
