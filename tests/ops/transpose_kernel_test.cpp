#include "ops/kernels/elementwise/transpose.h"
#include "tests/ops/kernel_test.h"

namespace jitney {
namespace {

class Transposition : public test::KernelTest {};
JITNEY_FOR_EACH_ISA(Transposition);

TEST_P(Transposition, MovesEveryElement) {
  for (int i = 0; i < 30; ++i) {
    const auto side = [&] { return between(BatchTranspose::kMinSize, i % 3 == 0 ? 20 : 270); };
    BatchTranspose::Problem m{between(1, 3), side(), side(), nullptr};
    const int64_t size = m.rows * m.columns;
    const auto input = values<float>(m.batch * size, -1, 1);
    std::vector<float> output(input.size());
    m.input = input.data();
    run<BatchTranspose>(m, output.data());
    for (int64_t j = 0; j < std::ssize(input); ++j) {
      const int64_t row = j % size / m.columns;
      ASSERT_EQ(output[j / size * size + j % m.columns * m.rows + row], input[j]) << j;
    }
  }
}

}  // namespace
}  // namespace jitney
