#pragma once

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <fstream>

namespace jitney {

// The resident memory of the process with that id, or 0 if it cannot be read.
inline size_t resident_bytes_of(const std::string& process) {
  size_t total_pages = 0, resident_pages = 0;
  std::ifstream("/proc/" + process + "/statm") >> total_pages >> resident_pages;
  return resident_pages * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

// This process's resident memory. While no file can be opened, this repeats its last answer.
inline size_t resident_bytes() {
  static std::atomic<size_t> last = 0;
  if (const size_t bytes = resident_bytes_of("self")) last = bytes;
  return last;
}

// Gives freed memory back to the system. Otherwise glibc keeps all but the largest blocks.
inline void release_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace jitney
