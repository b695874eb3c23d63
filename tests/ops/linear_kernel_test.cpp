#include "kernel_test.h"
#include "linear/kernel.h"

namespace jitney::linear {
namespace {

class FloatLinear : public test::KernelTest {};

TEST_P(FloatLinear, MatchesPlainSumsAtEverySize) {
  for (int64_t rows = 1; rows <= 64; ++rows) {
    const int64_t depth = between(1, 300);
    const int64_t outputs = between(1, 70);
    const auto input = values<float>(rows * depth, -1, 1);
    const auto weight = values<float>(outputs * depth, -1, 1);
    const auto bias = values<float>(rows % 3 == 0 ? 0 : outputs, -1, 1);
    std::vector<float> output(rows * outputs);
    run<FewRows>(Problem{rows, depth, outputs, input.data(), weight.data(),
                         bias.empty() ? nullptr : bias.data(), output.data()});
    for (int64_t i = 0; i < rows * outputs; ++i) {
      double sum = bias.empty() ? 0 : bias[i % outputs];
      for (int64_t k = 0; k < depth; ++k) {
        sum += double{input[i / outputs * depth + k]} * weight[i % outputs * depth + k];
      }
      ASSERT_NEAR(output[i], sum, 5e-5) << rows << " x " << depth << " x " << outputs;
    }
  }
}

JITNEY_FOR_EACH_ISA(FloatLinear);

}  // namespace
}  // namespace jitney::linear
