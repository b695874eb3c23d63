/* Reads a strip of digits with the model that `make demo` saves, after `jitney compile`.
 * Neither torch nor Python is involved. */
#include <inttypes.h>
#include <jitney/engine.h>
#include <stdio.h>
#include <stdlib.h>

enum { kOutputs = 2, kLongestSide = 1 << 14 };

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes);
  if (memory == NULL) fail("out of memory");
  return memory;
}

/* A binary PPM file without comments, as RGB uint8 [1, 3, height, width]. */
static jitney_tensor read_ppm(const char* path) {
  FILE* file = fopen(path, "rb");
  int width = 0, height = 0, white = 0;
  if (file == NULL || fscanf(file, "P6 %5d %5d %3d%*c", &width, &height, &white) != 3 ||
      white != 255 || width < 1 || height < 1 || width > kLongestSide || height > kLongestSide) {
    fail("cannot read the picture as an 8-bit binary PPM file");
  }
  const size_t pixels = (size_t)width * height;
  uint8_t* planes = allocate(3 * pixels);
  for (size_t i = 0; i < 3 * pixels; ++i) {
    const int value = getc(file);
    if (value == EOF) fail("the picture is truncated");
    planes[i % 3 * pixels + i / 3] = (uint8_t)value;
  }
  fclose(file);
  return (jitney_tensor){JITNEY_UINT8, 4, {1, 3, height, width}, planes, 3 * pixels};
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: read_digits MODEL.jitney IMAGE.ppm\n", stderr);
    return 2;
  }
  jitney_model* model;
  jitney_stream* stream;
  if (jitney_model_load(argv[1], &model) || jitney_stream_create(model, 1, &stream)) {
    fail(jitney_error_message());
  }
  jitney_tensor image = read_ppm(argv[2]);

  /* A call with no room for the outputs gives their shapes. Later calls reuse the buffers. */
  jitney_tensor outputs[kOutputs] = {{0}};
  if (jitney_run(stream, &image, 1, outputs, kOutputs) != JITNEY_SMALL_BUFFER) {
    fail(jitney_error_message());
  }
  for (int i = 0; i < kOutputs; ++i) {
    outputs[i].bytes = jitney_tensor_bytes(&outputs[i]);
    outputs[i].data = allocate(outputs[i].bytes);
  }
  if (jitney_run(stream, &image, 1, outputs, kOutputs)) fail(jitney_error_message());

  if (outputs[0].dtype != JITNEY_INT64 || outputs[0].rank != 2)
    fail("this is not the digit reader");
  const int64_t* digits = outputs[0].data;
  for (int64_t i = 0; i < outputs[0].shape[1]; ++i) printf("%" PRId64, digits[i]);
  putchar('\n');

  for (int i = 0; i < kOutputs; ++i) free(outputs[i].data);
  free(image.data);
  jitney_stream_free(stream);
  jitney_model_free(model);
}
