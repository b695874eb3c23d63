// Convolutions, by each of their kernels.
#include "ops/kernels/convolution/winograd.h"
#include "tests/engine/engine_test.h"

namespace jitney::test {
namespace {

class Convolutions : public EngineTest {
 protected:
  WindowAxis random_window() {
    return window(between(1, 3), between(0, 2), between(1, 3), between(1, 2), between(0, 1));
  }
  // An image that holds at least one window, and at most `spare` more pixels along each axis.
  Node* image_for(int64_t channels, const std::vector<WindowAxis>& axes, int64_t spare) {
    Dims sizes{between(1, 2), channels};
    for (const WindowAxis& a : axes) {
      sizes.push_back(std::max<int64_t>(a.dilated_kernel() - 2 * a.padding, 1) + between(0, spare));
    }
    return input(sizes);
  }
  // Whether Winograd's kernel would keep the transformed weights whole, or the inputs.
  [[nodiscard]] bool keeps_weights(Node* layer) const {
    kernels::Winograd::Problem p{};
    const auto& axes = layer->as<op::Convolution>()->axes;
    p.batch = layer->sizes[0], p.channels = layer->inputs[0]->sizes[1], p.outputs = layer->sizes[1];
    p.depth = axes[0], p.height = axes[1], p.width = axes[2];
    return kernels::Winograd::blocking(p, GetParam()).keeps_weights;
  }

  const std::vector<WindowAxis> same_3x3{window(3, 1), window(3, 1)};
};
JITNEY_FOR_EACH_ISA(Convolutions);

TEST_P(Convolutions, DirectInOneToThreeDimensions) {
  for (int i = 0; i < 90; ++i) {
    SCOPED_TRACE(i);
    std::vector<WindowAxis> axes(1 + i % 3);
    for (WindowAxis& axis : axes) axis = random_window();
    // An odd number of channels in each group rules Winograd's kernel out.
    const int64_t groups = one_of({1, 1, 2, 3});
    Node* x = image_for(groups * one_of({1, 3, 7}), axes, 12 / std::ssize(axes) - 2);
    Node* layer = convolution(x, groups * between(2, i % 3 == 0 ? 70 : 18), axes, groups);
    EXPECT_EQ(check({with_random_epilogue(layer)}).kernels, "convolution");
  }
}

TEST_P(Convolutions, DirectInSeveralBlocks) {
  check({with_random_epilogue(convolution(input({1, 131, 5, 6}), 21, same_3x3))});
  check({with_random_epilogue(convolution(input({1, 401, 9}), 21, {window(3, 1)}))});
  check({with_random_epilogue(convolution(input({2, 6, 17, 15}), 38, same_3x3, 2))});
}

TEST_P(Convolutions, FewOutputsAreFolded) {
  for (const int64_t outputs : {1, 2, 3, 4, 7, 8}) {
    for (const int64_t channels : {2, 4, 6, 12, 1100}) {
      SCOPED_TRACE(testing::Message() << channels << " channels, " << outputs << " outputs");
      const int64_t groups = outputs > 1 && channels < 100 ? between(1, 3) : 1;
      Node* x = input({1, groups * channels, between(5, 14)});
      check({with_random_epilogue(convolution(x, groups * outputs, {random_window()}, groups))});
      check({with_random_epilogue(linear(input({between(1, 14), channels}), outputs))});
    }
  }
}

TEST_P(Convolutions, Transposed) {
  for (int i = 0; i < 60; ++i) {
    SCOPED_TRACE(i);
    const int64_t groups = between(1, 2);
    Dims sizes{between(1, 2), groups * between(1, 5)};
    std::vector<WindowAxis> axes(1 + i % 3);
    for (WindowAxis& a : axes) {
      // Each phase of the output must have a tap.
      do a = random_window();
      while (a.stride > 1 && (a.kernel < a.stride || a.dilation > 1));
      sizes.push_back(between(1, 3));
      a.padding = std::min(a.padding, ((sizes[-1] - 1) * a.stride + a.dilated_kernel() - 1) / 2);
    }
    Node* layer = convolution(input(sizes), groups * between(1, 18), axes, groups, true);
    EXPECT_TRUE(check({with_random_epilogue(layer)}).kernels.starts_with("transposed_convolution"));
  }
}

TEST_P(Convolutions, DepthwiseInEachVariant) {
  for (const WindowAxis& width :
       {window(3, 1), window(3, 1, 2), window(5, 2), window(5, 1, 2, 1, 1), window(7, 3),
        window(4, 5, 3), window(3, 2, 1, 2), window(1, 0)}) {
    for (const int64_t channels : {2, 3, 7, 16, 21, 35}) {
      SCOPED_TRACE(testing::Message() << width.kernel << " taps, stride " << width.stride);
      std::vector<WindowAxis> axes{width};
      if (coin()) axes.insert(axes.begin(), random_window());
      Node* layer =
          convolution(image_for(channels, axes, 36 / std::ssize(axes)), channels, axes, channels);
      EXPECT_EQ(check({with_random_epilogue(layer)}).kernels, "depthwise");
    }
  }
  Node* large = convolution(input({2, 20, 11, 35}), 20, same_3x3, 20);
  EXPECT_EQ(check({with_random_epilogue(large)}).kernels, "depthwise");
}

TEST_P(Convolutions, WinogradInBothModes) {
  struct Case {
    Dims input;
    int64_t outputs;
    std::vector<WindowAxis> axes;
    bool keeps_weights;
  };
  for (const Case& c : std::initializer_list<Case>{
           {{1, 16, 18, 19}, 16, same_3x3, true},
           {{2, 32, 16, 14}, 16, {window(3, 0, 1, 1, 1), window(3, 2)}, true},
           {{1, 16, 3, 11, 12}, 16, {window(3, 1), window(3, 1), window(3, 1)}, true},
           {{1, 16, 35, 36}, 80, same_3x3, true},
           {{1, 16, 8, 11}, 80, same_3x3, false},
           {{1, 16, 18, 19}, 19, same_3x3, true},
           {{1, 16, 12, 12}, 67, same_3x3, false},
           // With AVX-512, these transform the weights in registers.
           {{1, 80, 8, 8}, 85, same_3x3, false},
           {{1, 48, 4, 12}, 64, same_3x3, false},
           {{1, 32, 2, 8, 8}, 48, {window(2, 0), window(3, 1), window(3, 1)}, false},
           {{2, 16, 3, 9, 10}, 32, {window(2, 0), window(3, 0), window(3, 0)}, false},
           {{1, 16, 39, 39}, 112, same_3x3, false}}) {
    Node* layer = convolution(input(c.input), c.outputs, c.axes);
    EXPECT_EQ(keeps_weights(layer), c.keeps_weights);
    EXPECT_EQ(check({with_random_epilogue(layer)}).kernels, "winograd");
  }
}

// The transforms would spread an outlier's rounding error, or a NaN, over its whole tile.
TEST_P(Convolutions, WinogradConfinesOutliersToTheirWindows) {
  for (const double outlier : {1e6, 1e30, kInf, kNan}) {
    for (const int64_t size : {12, 20}) {
      SCOPED_TRACE(outlier);
      Tensor image = random_tensor({1, 16, size, size});
      image[{0, between(0, 15), between(0, size - 1), between(0, size - 1)}] =
          static_cast<float>(outlier);
      Node* layer = convolution(strided(image), 16, same_3x3);
      EXPECT_EQ(keeps_weights(layer), size == 20);
      if (std::isnan(outlier)) layer = with_random_epilogue(layer);
      EXPECT_EQ(check({layer}).kernels, "winograd");
    }
  }
}

TEST_P(Convolutions, WinogradGivesExactZerosInAHole) {
  for (const int64_t size : {12, 20}) {
    Tensor image = random_tensor({1, 16, size, size});
    for_each_index({16, 3, 3}, [&](const Dims& i) { image[{0, i[0], 4 + i[1], 6 + i[2]}] = 0; });
    const Outcome outcome = check({convolution(strided(image), 16, same_3x3)});
    EXPECT_EQ(outcome.kernels, "winograd");
    for (int64_t c = 0; c < 16; ++c) EXPECT_EQ(outcome.outputs[0][(c * size + 5) * size + 7], 0);
  }
}

TEST_P(Convolutions, DesignedFiltersStayExact) {
  Tensor image = random_tensor({1, 16, 12, 12}, -9, 9);
  for (double& value : image.values) value = std::round(value);
  Node* layer = convolution(strided(image), 16, same_3x3);
  std::vector<float> filters = values<float>(16 * 16 * 9, -2, 2);
  for (float& value : filters) value = std::round(value);
  layer->as<op::Convolution>()->weight = make_constant({16, 16, 3, 3}, filters);
  EXPECT_EQ(check({layer}, kExact).kernels, "convolution");
}

TEST_P(Convolutions, ProducersWriteIntoThePaddedImage) {
  // The one copy makes the channels-last result contiguous.
  const auto copies = [&](Node* x) { return check({convolution(x, 5, same_3x3)}).copies; };
  EXPECT_EQ(copies(graph.concat({input({2, 9, 5, 4}), input({2, 8, 5, 4})}, 1)), 1);
  EXPECT_EQ(copies(graph.activate(input({2, 17, 5, 4}), {Activation::tanh})), 1);
  EXPECT_EQ(copies(convolution(channels_last_input({2, 17, 5, 4}), 17, same_3x3, 17)), 1);
}

TEST_P(Convolutions, PartsAreComputedInsideTheirConcatenation) {
  for (const int64_t axis : {0, 1, 2, 3}) {
    Node* x = channels_last_input({2, 16, 13, 14});
    Node* shared = convolution(x, 16, same_3x3, 16);
    Node* inner = graph.concat({shared, convolution(shared, 16, same_3x3)}, axis);
    Node* pointwise = convolution(x, 16, {window(1, 0), window(1, 0)});
    Node* y = graph.concat({pointwise, inner, graph.activate(shared, {Activation::tanh})}, axis);
    EXPECT_EQ(check({y, shared}).kernels, "depthwise winograd convolution elementwise");
  }
  Node* twice = convolution(input({1, 3, 5}), 4, {window(3, 1)});
  EXPECT_EQ(check({graph.concat({twice, twice}, 1)}).kernels, "convolution concat");
}

}  // namespace
}  // namespace jitney::test
