// The fixture of the kernels' tests. They need no torch, so they also run under sanitizers and in
// emulators. Arrays have their exact size, so that a sanitizer sees any access past the end.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <thread>
#include <vector>

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::test {

inline std::vector<cpu::Isa> available_isas() {
  std::vector<cpu::Isa> all;
  for (int i = 0; i <= static_cast<int>(cpu::supported_isa()); ++i) {
    all.push_back(static_cast<cpu::Isa>(i));
  }
  return all;
}

// Runs once for each instruction set that this CPU has.
class KernelTest : public testing::TestWithParam<cpu::Isa> {
 protected:
  int64_t between(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random_);
  }
  double uniform(double least, double most) {
    return std::uniform_real_distribution<double>(least, most)(random_);
  }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  template <class T>
  std::vector<T> values(int64_t count, double least, double most) {
    std::vector<T> all(count);
    for (T& value : all) value = static_cast<T>(uniform(least, most));
    return all;
  }

  // Has one thread or three.
  cpu::Executor random_executor() { return {one_of({1, 3}), split_in_three}; }

  template <class Kernel, class... Args>
  void run(const Args&... args) {
    cpu::dispatch<Kernel>(GetParam(), args..., random_executor());
  }

 private:
  static void split_in_three(int64_t count, cpu::Executor::Body body, const void* context) {
    std::vector<std::jthread> threads;
    for (int64_t i = 0; i < 3; ++i) {
      const int64_t begin = count * i / 3;
      const int64_t end = count * (i + 1) / 3;
      if (begin < end) threads.emplace_back(body, context, begin, end);
    }
  }

  std::mt19937_64 random_{20261225};  // NOLINT(bugprone-random-generator-seed): reproducible.
};

}  // namespace jitney::test

#define JITNEY_FOR_EACH_ISA(Suite)                                                        \
  INSTANTIATE_TEST_SUITE_P(Isa, Suite, testing::ValuesIn(jitney::test::available_isas()), \
                           [](const auto& test) { return std::string(isa_name(test.param)); })
