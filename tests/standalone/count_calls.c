/* count_calls MODEL.jitney SIZE NUMBER: runs a model four times on zeros, with SIZE for each free
 * dimension but the first, and NUMBER for each integer. Prints how often each call allocated,
 * freed or locked. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <jitney/engine.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static long calls;

#define COUNTED(result, name, parameters, arguments) \
  result name parameters {                           \
    static __typeof__(name)* real;                   \
    if (!real) real = dlsym(RTLD_NEXT, #name);       \
    ++calls;                                         \
    return real arguments;                           \
  }

COUNTED(void*, malloc, (size_t n), (n))
COUNTED(void*, realloc, (void* p, size_t n), (p, n))
COUNTED(void*, aligned_alloc, (size_t a, size_t n), (a, n))
COUNTED(int, posix_memalign, (void** p, size_t a, size_t n), (p, a, n))
COUNTED(void, free, (void* p), (p))
COUNTED(void*, mmap, (void* p, size_t n, int a, int b, int c, off_t d), (p, n, a, b, c, d))
COUNTED(int, pthread_mutex_lock, (pthread_mutex_t * m), (m))
COUNTED(int, pthread_mutex_trylock, (pthread_mutex_t * m), (m))
COUNTED(int, pthread_rwlock_rdlock, (pthread_rwlock_t * m), (m))
COUNTED(int, pthread_rwlock_wrlock, (pthread_rwlock_t * m), (m))

int main(int argc, char** argv) {
  static _Alignas(8) char memory[16][1 << 20];
  jitney_model* model;
  jitney_stream* stream;
  if (argc != 4 || jitney_model_load(argv[1], &model) || jitney_stream_create(model, 1, &stream)) {
    return puts(jitney_error_message());
  }
  size_t input_count, output_count;
  const jitney_port* ports = jitney_model_inputs(model, &input_count);
  jitney_model_outputs(model, &output_count);
  jitney_tensor tensors[16];
  for (size_t i = 0; i < input_count + output_count; ++i) {
    tensors[i] = (jitney_tensor){.data = memory[i], .bytes = sizeof memory[i]};
    if (i >= input_count) continue;
    tensors[i].dtype = ports[i].dtype;
    tensors[i].rank = ports[i].rank;
    for (int axis = 0; axis < ports[i].rank; ++axis) {
      const int64_t size = ports[i].shape[axis];
      tensors[i].shape[axis] = size >= 0 ? size : axis == 0 ? 1 : atoi(argv[2]);
    }
    if (ports[i].rank == 0) *(int64_t*)memory[i] = atoi(argv[3]);
  }
  long counts[4];
  for (int i = 0; i < 4; ++i) {
    calls = 0;
    if (jitney_run(stream, tensors, input_count, tensors + input_count, output_count)) {
      return puts(jitney_error_message());
    }
    counts[i] = calls;
  }
  printf("%ld %ld %ld %ld", counts[0], counts[1], counts[2], counts[3]);
}
