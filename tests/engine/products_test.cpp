// Linear layers, batched products, attention and recurrent layers.
#include "tests/engine/engine_test.h"

namespace jitney::test {
namespace {

class Products : public EngineTest {
 protected:
  // `sizes` are the batch, the heads, the queries and the keys.
  Node* attention(const Dims& sizes, int64_t key_heads, op::Attention op, Node* mask = nullptr) {
    const Dims keys{sizes[0], key_heads, sizes[3]};
    const int64_t key_size = between(1, 20), value_size = one_of({1, 8, 19, 70});
    std::vector<Node*> inputs{input(sizes.with(3, key_size)), input(keys + Dims{key_size}),
                              input(keys + Dims{value_size})};
    if (mask != nullptr) inputs.push_back(mask);
    return graph.add(op, inputs, sizes.with(3, value_size));
  }
  // Broadcast along any axes. It hides a third of the scores, and at times all of a query's.
  Node* random_mask(Dims sizes) {
    for (int64_t& size : sizes) size = coin() ? size : 1;
    Tensor mask = random_tensor(sizes);
    for (double& value : mask.values) value = between(0, 2) == 0 ? -kInf : value;
    if (sizes[2] > 1) std::fill_n(mask.values.end() - sizes[3], sizes[3], -kInf);
    return strided(mask);
  }
};
JITNEY_FOR_EACH_ISA(Products);

TEST_P(Products, LinearWithAnyRowsColumnsAndEpilogue) {
  for (int i = 0; i < 100; ++i) {
    SCOPED_TRACE(i);
    const Dims rows = i % 4 == 0 ? random_sizes(between(0, 6), 2) : random_sizes(i % 4, 5);
    Node* layer = linear(input(rows + Dims{between(1, 40)}), between(1, 140));
    EXPECT_EQ(check({with_random_epilogue(layer)}).kernels, "linear");
  }
}

TEST_P(Products, LinearInSeveralBlocks) {
  for (const auto& [rows, k, columns] : std::initializer_list<std::array<int64_t, 3>>{
           {7, 1025, 67}, {1, 2500, 33}, {100, 1100, 5}, {410, 90, 70}, {2, 40, 1600}}) {
    check({with_random_epilogue(linear(input({rows, k}), columns))});
  }
}

TEST_P(Products, Matmul) {
  for (int i = 0; i < 50; ++i) {
    SCOPED_TRACE(i);
    const Dims batch = i < 2 ? Dims{2} : random_sizes(between(0, 3), 2);
    const int64_t rows = i == 0 ? 200 : between(1, 14), k = i == 1 ? 1100 : between(1, 20);
    const int64_t columns = between(1, 80);
    Node* left = input(batch + Dims{rows, k});
    const double bound = 1 / std::sqrt(k);
    Node* right =
        strided(random_tensor((coin() ? batch : Dims()) + Dims{k, columns}, -bound, bound));
    right = graph.expand(right, batch + right->sizes.last(2));
    check({graph.add(op::Matmul{}, {left, right}, batch + Dims{rows, columns})});
  }
}

TEST_P(Products, AttentionWithMasksAndGroupedHeads) {
  for (int i = 0; i < 40; ++i) {
    SCOPED_TRACE(i);
    const int64_t key_heads = between(1, 2);
    const Dims sizes{between(1, 2), key_heads * between(1, 2), one_of({1, 5, 13, 53}),
                     one_of({1, 7, 16, 70})};
    const op::Attention op{static_cast<float>(uniform(0.1, 1)), coin(), true};
    check({attention(sizes, key_heads, op, coin() ? random_mask(sizes) : nullptr)});
  }
}

TEST_P(Products, AttentionOverSeveralBlocksOfKeys) {
  const Dims sizes{1, 2, 7, 1100};
  check({attention(sizes, 1, {1, false, false})});
  check({attention(sizes, 2, {1, false, true}, strided(random_tensor(sizes, -9, 9)))});
}

TEST_P(Products, AttentionDeclinesResultsThatAreNotFinite) {
  const auto declines_with = [&](double last_row, bool zeros_if_masked) {
    Node* mask = strided({{1, 1, 2, 1}, {0, last_row}});
    return declines(attention({1, 1, 2, 9}, 1, {1, false, zeros_if_masked}, mask));
  };
  EXPECT_FALSE(declines_with(-kInf, true));
  EXPECT_TRUE(declines_with(-kInf, false));
  EXPECT_TRUE(declines_with(kInf, true));
  EXPECT_TRUE(declines_with(kNan, true));
}

TEST_P(Products, Recurrence) {
  using Cell = kernels::Recurrence::Cell;
  for (int i = 0; i < 24; ++i) {
    SCOPED_TRACE(i);
    const bool is_lstm = i % 2 == 0;
    const int64_t steps = between(1, 4), batch = i < 2 ? 100 : between(1, 7);
    const int64_t hidden = i < 2 ? 33 : between(1, 40), gates = (is_lstm ? 4 : 3) * hidden;
    std::vector<Node*> inputs{input({steps, batch, gates}), input({batch, hidden})};
    if (is_lstm) inputs.push_back(input({batch, hidden}));
    const op::Recurrence op{is_lstm ? Cell::lstm : Cell::gru, coin(),
                            weight({gates, hidden}, hidden), optional_values(gates)};
    check({graph.add(op, inputs, {steps + (is_lstm ? 1 : 0), batch, hidden})});
  }
}

}  // namespace
}  // namespace jitney::test
