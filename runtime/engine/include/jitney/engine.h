/* Runs the .jitney files that `jitney compile` writes, without torch.
 *
 *   jitney_model* model;
 *   jitney_stream* stream;
 *   if (jitney_model_load("m.jitney", &model) || jitney_stream_create(model, 1, &stream))
 *     return puts(jitney_error_message());
 *   float x[48] = {0}, y[12];
 *   jitney_tensor input = {JITNEY_FLOAT32, 2, {1, 48}, x, sizeof x};
 *   jitney_tensor output = {.data = y, .bytes = sizeof y};
 *   if (jitney_run(stream, &input, 1, &output, 1)) return puts(jitney_error_message());
 *
 * Any number of threads may share a model. One thread at a time may use a stream. */
#ifndef JITNEY_ENGINE_H
#define JITNEY_ENGINE_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define JITNEY_ENGINE_API __attribute__((visibility("default")))
#define JITNEY_MAX_RANK 8

typedef enum {
  JITNEY_OK = 0,
  JITNEY_BAD_FILE = 1,     /* It is missing, damaged, of another format, or too new. */
  JITNEY_BAD_ARGUMENT = 2, /* A null pointer, or inputs that do not fit the signature. */
  JITNEY_REFUSED = 3,      /* The model raised an error, or the engine cannot make this call. */
  JITNEY_SMALL_BUFFER = 4, /* An output does not fit. Every output has its shape. */
  JITNEY_NO_MEMORY = 5,
  JITNEY_WRONG_ANSWER = 6 /* From jitney_model_check. */
} jitney_status;

/* A boolean is a byte that holds 0 or 1. */
typedef enum {
  JITNEY_UINT8 = 0,
  JITNEY_INT64 = 4,
  JITNEY_FLOAT32 = 6,
  JITNEY_FLOAT64 = 7,
  JITNEY_BOOL = 11
} jitney_dtype;

/* Its elements lie in row-major order, without gaps, and are aligned as their type is. */
typedef struct {
  int32_t dtype; /* A jitney_dtype. */
  int32_t rank;
  int64_t shape[JITNEY_MAX_RANK];
  void* data;
  size_t bytes; /* The room at `data`. */
} jitney_tensor;

/* An input or an output. A number is an int64, float64 or boolean tensor of rank 0. */
typedef struct {
  const char* name;
  int32_t dtype;
  int32_t rank;                   /* For an output, -1 if it varies. */
  int64_t shape[JITNEY_MAX_RANK]; /* -1 for a free dimension. */
  /* The name of each free dimension, or null. Inputs' dimensions of one name must be equal. */
  const char* dimensions[JITNEY_MAX_RANK];
} jitney_port;

typedef struct jitney_model jitney_model;
typedef struct jitney_stream jitney_stream;

/* The cause and the fix of this thread's last failure. Valid until its next one. */
JITNEY_ENGINE_API const char* jitney_error_message(void);

/* Both copy what they read, so the file or the memory may change afterwards. */
JITNEY_ENGINE_API jitney_status jitney_model_load(const char* path, jitney_model** model);
JITNEY_ENGINE_API jitney_status jitney_model_load_memory(const void* data, size_t bytes,
                                                         jitney_model** model);
/* Its streams stay usable. Null is ignored. */
JITNEY_ENGINE_API void jitney_model_free(jitney_model* model);

/* Both return an array that lives as long as the model, and store its length. */
JITNEY_ENGINE_API const jitney_port* jitney_model_inputs(const jitney_model* model, size_t* count);
JITNEY_ENGINE_API const jitney_port* jitney_model_outputs(const jitney_model* model, size_t* count);

/* Runs the file's generated input on this machine, and compares the result with torch's. */
JITNEY_ENGINE_API jitney_status jitney_model_check(const jitney_model* model);

/* A stream has its own copy of the model's state, and its own working memory. `threads` counts
 * the calling thread, so with 1 none is started. */
JITNEY_ENGINE_API jitney_status jitney_stream_create(const jitney_model* model, int threads,
                                                     jitney_stream** stream);
/* Restores the state that the file stores. */
JITNEY_ENGINE_API void jitney_stream_reset(jitney_stream* stream);
/* Refuses a call that needs more working memory than this. The default is 16 GiB. */
JITNEY_ENGINE_API void jitney_stream_limit_memory(jitney_stream* stream, size_t bytes);
JITNEY_ENGINE_API void jitney_stream_free(jitney_stream* stream);

/* Takes the inputs and outputs in the order of their ports. The caller sets each output's `data`
 * and `bytes`, which must not overlap another tensor, and the call sets the rest. To learn the
 * outputs' sizes, pass zero `bytes` and expect JITNEY_SMALL_BUFFER. A call that fails leaves the
 * state unchanged.
 *
 * The first call with some shapes compiles a plan. With one thread, later calls that take the same
 * path through the model neither allocate nor lock. */
JITNEY_ENGINE_API jitney_status jitney_run(jitney_stream* stream, const jitney_tensor* inputs,
                                           size_t input_count, jitney_tensor* outputs,
                                           size_t output_count);

/* The memory that a tensor's elements take. */
JITNEY_ENGINE_API size_t jitney_tensor_bytes(const jitney_tensor* tensor);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size) */

#endif
