#include <array>
#include <cmath>

#include "ops/kernels/recurrent/lltm.h"
#include "tests/ops/kernel_test.h"

namespace jitney::recurrent {
namespace {

using Doubles = std::vector<double>;

struct Sizes {
  int64_t steps, batch, features, state;
};

// Input, weight, bias, h and c.
template <class T>
using Arguments = std::array<std::vector<T>, 5>;

// Returns every step's h, followed by the final c.
Doubles reference(const Sizes& s, Arguments<double> arguments) {
  auto& [input, weight, bias, h, c] = arguments;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const int64_t k_size = s.state + s.features;
  Doubles all;
  for (int64_t row = 0; row < s.steps * s.batch; ++row) {
    const int64_t first = row % s.batch * s.state;
    Doubles z = bias;
    for (int64_t j = 0; j < 3 * s.state; ++j) {
      for (int64_t k = 0; k < k_size; ++k) {
        z[j] += weight[j * k_size + k] *
                (k < s.state ? h[first + k] : input[row * s.features + k - s.state]);
      }
    }
    for (int64_t j = 0; j < s.state; ++j) {
      const double candidate = z[2 * s.state + j];
      c[first + j] += sigmoid(z[j]) * (candidate > 0 ? candidate : std::expm1(candidate));
      all.push_back(h[first + j] = std::tanh(c[first + j]) * sigmoid(z[s.state + j]));
    }
  }
  all.insert(all.end(), c.begin(), c.end());
  return all;
}

class Lltm : public test::KernelTest {
 protected:
  template <class T>
  void check(const Sizes& s, double tolerance) {
    SCOPED_TRACE(testing::Message() << s.steps << " x " << s.batch << " x " << s.features
                                    << ", state " << s.state << ", " << sizeof(T) << " bytes");
    const int64_t rows = s.steps * s.batch;
    const int64_t k_size = s.state + s.features;
    const double bound = 1 / std::sqrt(k_size);
    const Arguments<T> given = {values<T>(rows * s.features, -1, 1),
                                values<T>(3 * s.state * k_size, -bound, bound),
                                values<T>(3 * s.state, -1, 1), values<T>(s.batch * s.state, -1, 1),
                                values<T>(s.batch * s.state, -1, 1)};
    Arguments<double> exact;
    for (int i = 0; i < 5; ++i) exact[i].assign(given[i].begin(), given[i].end());
    const Problem<T> problem{s.steps,    s.batch,         s.features,
                             s.state,    given[0].data(), s.batch * s.features,
                             s.features, given[1].data(), given[3].data()};
    std::vector<T> hs(rows * s.state);
    std::vector<T> saved(rows * kSavedParts * s.state);
    std::vector<T> c = given[4];
    run<Forward>(problem, ForwardArrays<T>{given[2].data(), c.data(), hs.data(), saved.data()});
    const Doubles expected = reference(s, exact);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(i < hs.size() ? hs[i] : c[i - hs.size()], expected[i], tolerance) << i;
    }

    // Compares the gradient of a random weighted sum of the results with a finite difference, along
    // a random direction for each argument.
    const std::vector<T> grad_hs = values<T>(rows * s.state, -1, 1);
    const std::vector<T> grad_c = values<T>(s.batch * s.state, -1, 1);
    Arguments<T> gradient = {given[0], given[1], given[2], std::vector<T>(c.size()), grad_c};
    run<Backward>(problem,
                  BackwardArrays<T>{hs.data(), saved.data(), grad_hs.data(), gradient[3].data(),
                                    gradient[4].data(), gradient[0].data(), gradient[1].data(),
                                    gradient[2].data()});
    for (int i = 0; i < 5; ++i) {
      constexpr double kStep = 1e-8;
      Arguments<double> moved = exact;
      double derivative = 0;
      double size = 1;
      for (size_t j = 0; j < moved[i].size(); ++j) {
        const double direction = uniform(-1, 1);
        moved[i][j] += kStep * direction;
        derivative += gradient[i][j] * direction;
        size += std::abs(gradient[i][j] * direction);
      }
      const Doubles after = reference(s, moved);
      double change = 0;
      for (size_t j = 0; j < after.size(); ++j) {
        change += (after[j] - expected[j]) * (j < hs.size() ? grad_hs[j] : grad_c[j - hs.size()]);
      }
      EXPECT_NEAR(derivative, change / kStep, 1e-5 * size) << "argument " << i;
    }
  }
};
JITNEY_FOR_EACH_ISA(Lltm);

TEST_P(Lltm, MatchesTheEquationsAtOddSizes) {
  for (int i = 0; i < 30 && !HasFailure(); ++i) {
    const Sizes sizes{one_of<int64_t>({1, 2, 9}), between(1, 13), between(0, 20), between(1, 52)};
    check<float>(sizes, 1e-5);
    check<double>(sizes, 1e-13);
  }
}

TEST_P(Lltm, MatchesTheEquationsWhereThreadsShareUnits) {
  check<float>({1, 3, 40, 150}, 1e-5);
  check<float>({35, 1, 20, 190}, 1e-4);
}

}  // namespace
}  // namespace jitney::recurrent
