// Each rule fires where it should and nowhere else. check() compares the values with those of the
// graph before any rule.
#include "tests/engine/engine_test.h"

namespace jitney::test {
namespace {

class Passes : public EngineTest {
 protected:
  Node* add(Node* a, Node* b) { return graph.apply(Operation::add, {a, b}); }
  Node* times(Node* a, Node* b) { return graph.apply(Operation::multiply, {a, b}); }
  Node* times(Node* a, float b) { return times(a, graph.scalar(b)); }
  Node* over(Node* a, float b) { return graph.apply(Operation::divide, {a, graph.scalar(b)}); }
  Node* relu(Node* x) { return graph.activate(x, {Activation::clamp}); }
  Node* literal(const Dims& sizes) { return graph.literal(weight(sizes)); }
  std::string kernels_of(Node* output) { return check({output}).kernels; }

  Activation matched_activation(Node* y) {
    Node node = check({y}).optimized;
    const auto* instruction = as_single(node, Operation::activation);
    return instruction == nullptr ? Activation::none : instruction->function.kind;
  }
};
JITNEY_FOR_EACH_ISA(Passes);

TEST_P(Passes, FoldPadding) {
  const auto folds = [&](const Dims& before, const Dims& sizes, float value, bool is_output = false,
                         bool transposed = false) {
    Node* padded = graph.add(op::Pad{before, value}, {input({1, 4, 5, 6})}, sizes);
    const int64_t groups = one_of<int64_t>({1, sizes[1]});
    Node* y = convolution(padded, sizes[1], {window(3, 1, 2), window(3, 0)}, groups, transposed);
    const std::vector<Node*> outputs = is_output ? std::vector{y, padded} : std::vector{y};
    return check(outputs).optimized.as<op::Convolution>()->axes[2].size == 6;
  };
  EXPECT_TRUE(folds({0, 0, 0, 0}, {1, 4, 6, 7}, 0));
  EXPECT_TRUE(folds({0, 0, 2, 1}, {1, 4, 7, 10}, 0));
  EXPECT_TRUE(folds({0, 0, 1, 3}, {1, 4, 7, 9}, 0));
  EXPECT_FALSE(folds({0, 0, 1, 1}, {1, 4, 7, 8}, 1));
  EXPECT_FALSE(folds({0, 1, 1, 1}, {1, 5, 7, 8}, 0));
  EXPECT_FALSE(folds({0, 0, 1, 1}, {1, 4, 7, 8}, 0, true));
  EXPECT_FALSE(folds({0, 0, 1, 1}, {1, 4, 7, 8}, 0, false, true));
}

TEST_P(Passes, MatchAttention) {
  using Mode = kernels::NormalizeRows::Mode;
  const auto scores = [&](const Dims& batch = {2, 3}) {
    return graph.add(op::Matmul{}, {input(batch + Dims{5, 4}), input(batch + Dims{4, 7})},
                     batch + Dims{5, 7});
  };
  const auto fill = [&](Node* x, float value) {
    return graph.apply(Operation::select,
                       {strided({{7}, {0, 1, 0, 0, 1, 1, 0}}), graph.scalar(value), x});
  };
  const auto fuses = [&](Node* x, Mode mode = Mode::softmax, bool returns_weights = false) {
    Node* weights = graph.add(op::Normalize{mode}, {x}, x->sizes);
    Node* y = graph.add(op::Matmul{}, {weights, input(x->sizes.with(-2, 7).with(-1, 6))},
                        x->sizes.with(-1, 6));
    return check(returns_weights ? std::vector{y, weights} : std::vector{y})
        .kernels.ends_with("attention");
  };
  EXPECT_TRUE(fuses(scores({})));
  EXPECT_TRUE(fuses(over(times(scores({3}), -3), 2)));
  EXPECT_TRUE(fuses(add(over(scores(), 2), input({2, 1, 1, 7}))));
  EXPECT_TRUE(fuses(fill(times(scores(), 0.5F), -INFINITY)));
  EXPECT_TRUE(fuses(fill(scores(), std::numeric_limits<float>::lowest())));
  EXPECT_FALSE(fuses(fill(scores(), -2)));
  EXPECT_FALSE(fuses(times(add(scores(), input({7})), 2)));
  EXPECT_FALSE(fuses(add(add(scores(), input({7})), input({5, 1}))));
  EXPECT_FALSE(fuses(add(scores({1}), input({2, 5, 7}))));
  EXPECT_FALSE(fuses(times(scores(), 0.0F)));
  EXPECT_FALSE(fuses(scores({2, 1, 2})));
  EXPECT_FALSE(fuses(scores(), Mode::log_softmax));
  EXPECT_FALSE(fuses(scores(), Mode::softmax, true));
}

TEST_P(Passes, MatchActivation) {
  const auto one_plus = [&](Activation kind, Node* x) {
    return add(graph.activate(x, {kind}), graph.scalar(1));
  };
  const auto silu = [&](bool same_argument) {
    Node* x = input({50});
    return times(graph.activate(same_argument ? x : input({50}), {Activation::sigmoid}), x);
  };
  const auto gelu = [&](float half, float root) {
    Node* x = strided(random_tensor({50}, -4, 4));
    Node* gate = one_plus(Activation::erf, over(x, root));
    return times(times(x, half), gate);
  };
  const auto gelu_tanh = [&](float cubic) {
    Node* x = strided(random_tensor({50}, -4, 4));
    Node* inner = times(add(x, times(times(times(x, x), x), cubic)), 0.7978845608F);
    return times(times(x, 0.5F), one_plus(Activation::tanh, inner));
  };
  EXPECT_EQ(matched_activation(silu(true)), Activation::silu);
  EXPECT_EQ(matched_activation(silu(false)), Activation::none);
  EXPECT_EQ(matched_activation(gelu(0.5F, std::sqrt(2.0F))), Activation::gelu);
  EXPECT_EQ(matched_activation(gelu(0.5F, 1.414F)), Activation::none);
  EXPECT_EQ(matched_activation(gelu(0.25F, std::sqrt(2.0F))), Activation::none);
  EXPECT_EQ(matched_activation(gelu_tanh(0.044715F)), Activation::gelu_tanh);
  EXPECT_EQ(matched_activation(gelu_tanh(0.045F)), Activation::none);
}

TEST_P(Passes, FuseEpilogue) {
  // Every axis has the channels' size, so that sizes alone cannot tell the axes apart.
  const auto dense = [&] { return linear(input({4, 9}), 4); };
  const auto conv = [&] { return convolution(input({4, 3, 4}), 4, {window(3, 1)}); };
  EXPECT_EQ(kernels_of(relu(add(input({4, 4}), times(add(dense(), literal({4})), literal({4}))))),
            "linear");
  EXPECT_EQ(kernels_of(add(times(times(conv(), literal({4, 1})), 3), literal({1, 4, 1}))),
            "convolution");
  EXPECT_EQ(kernels_of(relu(graph.reshape(dense(), {2, 2, 4}))), "linear");
  EXPECT_EQ(kernels_of(add(dense(), dense())), "linear linear");

  EXPECT_EQ(kernels_of(add(conv(), literal({4}))), "convolution elementwise");
  EXPECT_EQ(kernels_of(add(dense(), literal({4, 1}))), "linear elementwise");
  EXPECT_EQ(kernels_of(add(dense(), literal({2, 4, 4}))), "linear elementwise");
  EXPECT_EQ(kernels_of(add(relu(dense()), literal({4}))), "linear elementwise");
  EXPECT_EQ(kernels_of(times(add(dense(), input({4, 4})), 2)), "linear elementwise");
  EXPECT_EQ(kernels_of(times(dense(), input({4, 4}))), "linear elementwise");
  EXPECT_EQ(kernels_of(times(add(dense(), literal({4})), INFINITY)), "linear elementwise");
  EXPECT_EQ(kernels_of(relu(graph.reshape(dense(), {2, 8}))), "linear elementwise");
  Node* shared = dense();
  EXPECT_EQ(check({relu(shared), shared}).kernels, "linear elementwise");
}

TEST_P(Passes, MergeShuffles) {
  // Cuts a channels-last image into patches, as MobileViT does.
  Node* x = graph.reshape(channels_last_input({1, 16, 4, 6}), {32, 2, 3, 2});
  x = graph.reshape(graph.transpose(x, 1, 2), {1, 16, 6, 4});
  EXPECT_EQ(check({graph.reshape(graph.transpose(x, 1, 3), {4, 6, 16})}, kExact).copies, 1);

  for (int i = 0; i < 150; ++i) {
    const auto random_factors = [&] {
      Dims sizes = Dims::filled(static_cast<int>(between(1, 5)), 1);
      for (const int64_t factor : {2, 2, 3, 5, 16}) sizes[between(0, sizes.size() - 1)] *= factor;
      return sizes;
    };
    x = input(random_factors());
    for (int64_t turns = between(1, 3); turns > 0; --turns) {
      x = graph.reshape(graph.permute(x, random_order(x->rank())), random_factors());
    }
    check({relu(x)}, kExact);
  }
}

TEST_P(Passes, TileChains) {
  const auto pooled = [&](Node* x) {
    op::Resample pool{kernels::Resample::Mode::maximum};
    for (const int axis : {2, 3}) {
      op::Resample::Axis& along = pool.axes[axis - 1] = {{}, {}};
      for (int64_t at = 0; at + 2 < x->sizes[axis]; at += 2) {
        along.windows.push_back({std::ssize(along.taps), std::ssize(along.taps) + 3, 1});
        for (int64_t tap = 0; tap < 3; ++tap) along.taps.push_back({at + tap, 1});
      }
    }
    return graph.add(pool, {x},
                     x->sizes.first(2) + Dims{(x->sizes[2] - 1) / 2, (x->sizes[3] - 1) / 2});
  };
  const std::vector<WindowAxis> pointwise{window(1, 0), window(1, 0)};
  const auto is_tiled = [&](Node* y) { return std::ranges::count(kernels_of(y), ' ') > 5; };
  cache_floats = 48'000;
  for (const WindowAxis& rows : {window(3, 1), window(3, 0, 2, 1, 1), window(2, 2, 1, 2)}) {
    Node* x = input({between(1, 2), 2, 61, 64});
    Node* y = convolution(relu(convolution(x, 24, pointwise)), 24, {rows, window(1, 0)}, 24);
    y = convolution(times(y, input({24, 1, 1})), 2, pointwise);
    EXPECT_TRUE(is_tiled(y->sizes == x->sizes ? add(y, x) : y));
  }
  EXPECT_TRUE(is_tiled(pooled(convolution(input({1, 2, 65, 64}), 24, pointwise))));
  Node* wide = graph.permute(convolution(input({7, 2, 24, 24}), 24, pointwise), {0, 2, 3, 1});
  EXPECT_TRUE(is_tiled(linear(graph.add(op::Normalize{}, {wide}, wide->sizes), 3)));
  Node* shared = convolution(input({1, 2, 65, 64}), 24, pointwise);
  EXPECT_EQ(check({pooled(shared), shared}).kernels, "convolution resample");
}

TEST_P(Passes, FuseElementwise) {
  Node* sum = add(input({3, 5}), input({5}));
  EXPECT_EQ(kernels_of(relu(times(sum, sum))), "elementwise");
  sum = add(input({3, 5}), input({5}));
  EXPECT_EQ(check({relu(sum), sum}).kernels, "elementwise elementwise");
  EXPECT_EQ(kernels_of(add(relu(input({5})), input({3, 5}))), "elementwise elementwise");

  for (const int extra : {0, 1}) {
    const char* expected = extra == 0 ? "elementwise" : "elementwise elementwise";
    Node* x = input({5});
    for (int i = 1; i < kernels::Elementwise::kMaxInputs + extra; ++i) x = add(x, input({5}));
    EXPECT_EQ(kernels_of(x), expected);
    x = input({5});
    for (int i = 0; i < kernels::Elementwise::kMaxInstructions + extra; ++i) x = add(x, x);
    EXPECT_EQ(kernels_of(x), expected);
  }
}

}  // namespace
}  // namespace jitney::test
