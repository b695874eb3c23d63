/* What the programs of without_torch.py share. Each takes MODEL CALLS SIZE..., and runs one float
 * tensor on one thread. It prints a line as soon as it has its first answer, and then the median
 * seconds of a call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kMostInputs = 3 * 224 * 224, kMostOutputs = 1000, kRounds = 15 };

static float input[kMostInputs], output[kMostOutputs];
static int64_t shape[4], elements = 1;
static int rank;

static void make_input(int argc, char** argv) {
  for (rank = 0; rank < argc - 3; ++rank) elements *= shape[rank] = atoi(argv[rank + 3]);
  for (int i = 0; i < elements; ++i) input[i] = (float)(i % 17 - 8) / 4;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int ascending(const void* a, const void* b) {
  return *(const double*)a < *(const double*)b ? -1 : 1;
}

static void time_calls(void (*call)(void), int calls) {
  call();
  long peak = 0;
  char line[256];
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status) && sscanf(line, "VmHWM: %ld", &peak) != 1) continue;
  printf("%.9g %ld\n", output[0], peak);
  fflush(stdout);
  double seconds[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    const double start = now();
    for (int i = 0; i < calls; ++i) call();
    seconds[round] = (now() - start) / calls;
  }
  qsort(seconds, kRounds, sizeof *seconds, ascending);
  printf("%g\n", seconds[kRounds / 2]);
}
