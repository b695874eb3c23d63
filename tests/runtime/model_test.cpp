// The runtime as a C++ program uses it, with no Python in the process.
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>
#include <jitney/jitney.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/library.h>
#include <unistd.h>

#include <latch>
#include <thread>

namespace {

using jitney::Model;

// Lets a test hold several calls inside a model at once.
std::latch* meeting = nullptr;

int64_t threads_inside() {
  if (meeting != nullptr) meeting->arrive_and_wait();
  return at::get_num_threads();
}

TORCH_LIBRARY(jitney_test, m) {
  m.def(torch::schema("threads_inside() -> int", c10::AliasAnalysisKind::CONSERVATIVE),
        &threads_inside);
}

// Lets source text call jitney.* and jitney_test.*.
struct Namespaces : torch::jit::NativeResolver {
  std::shared_ptr<torch::jit::SugaredValue> resolveValue(
      const std::string& name, torch::jit::GraphFunction& function,
      const torch::jit::SourceRange& where) override {
    if (name.starts_with("jitney")) return std::make_shared<torch::jit::BuiltinModule>(name);
    return NativeResolver::resolveValue(name, function, where);
  }
};

// A module with one buffer, `total`, saved and loaded.
Model load_source(const std::string& source, const torch::jit::ExtraFilesMap& extra_files = {}) {
  torch::jit::Module module("Test");
  module.register_buffer("total", at::zeros({2}));
  module.define(source, std::make_shared<Namespaces>());
  const auto path =
      std::filesystem::temp_directory_path() / ("jitney-" + std::to_string(getpid()) + ".pt");
  module.save(path.string(), extra_files);
  Model model = Model::load(path);
  std::filesystem::remove(path);
  return model;
}

template <class E, class F>
std::string message_from(const F& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

template <class F>
void on_threads(int count, const F& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
}

TEST(Model, RunsJitneysOperators) {
  const Model model = load_source(
      "def forward(self, image, matrix):\n"
      "  return jitney.warp_perspective(image, matrix, [2, 2])\n");
  const at::Tensor image = at::arange(16.0).view({4, 4});
  EXPECT_TRUE(model.run({image, at::eye(3)}).at(0).equal(image.slice(0, 0, 2).slice(1, 0, 2)));
}

TEST(Model, RunFlattensContainersAndNumbers) {
  const Model model = load_source(
      "def forward(self, pair: Tuple[Tensor, Tensor], times: int, rest: List[Tensor]):\n"
      "  return {'sum': pair[0] + pair[1] * times}, len(rest)\n");
  const at::Tensor one = at::ones({2});
  const auto outputs = model.run({one, one, at::scalar_tensor(3, at::kLong), one, one});
  ASSERT_EQ(outputs.size(), 2);
  EXPECT_TRUE(outputs[0].equal(one * 4));
  EXPECT_EQ(outputs[1].item<int64_t>(), 2);
}

TEST(Model, CallTakesTheMethodsOwnArguments) {
  const Model model = load_source(
      "def forward(self, text: str, scale: float = 2.0, x: Optional[Tensor] = None):\n"
      "  return text + '!', scale * 2, x is None\n");
  const auto result = model.call({"hi"}, {{"scale", 4}}).toTuple();
  EXPECT_EQ(result->elements()[0].toStringRef(), "hi!");
  EXPECT_EQ(result->elements()[1].toDouble(), 8.0);
  EXPECT_TRUE(result->elements()[2].toBool());
  EXPECT_EQ(message_from<jitney::InputError>([&] { model.call({1}); }),
            "input 'text' is int, expected str");
}

TEST(Model, ChecksInputsAgainstAStoredSignature) {
  const jitney::Signature signature{
      {{"x", "Tensor", at::kFloat, std::vector<jitney::Dim>{{{}, "batch"}, {2, ""}}}}, {}};
  const auto files = jitney::extra_files("forward", signature, {{"x", at::ones({3, 2})}});
  const Model model =
      load_source("def forward(self, x):\n  return x\n", {files.begin(), files.end()});
  EXPECT_TRUE(model.infer(model.example()).at(0).value.toTensor().equal(at::ones({3, 2})));
  EXPECT_EQ(message_from<jitney::InputError>([&] { model.run({at::ones({3, 5})}); }),
            "input 'x' is float32[3, 5], expected float32[batch, 2]; dimension 1 must be 2");
  EXPECT_EQ(message_from<jitney::InputError>([&] { model.run({at::Tensor()}); }),
            "input 'x' is an undefined tensor, expected Tensor");
}

TEST(Model, NamesAMissingFile) {
  EXPECT_EQ(message_from<jitney::LoadError>([] { Model::load("absent.pt"); }),
            "cannot load 'absent.pt': No such file or directory; check the path");
}

TEST(Model, GivesEachOfManyThreadsItsOwnAnswer) {
  const Model model = load_source("def forward(self, x):\n  return (x * 2 + self.total).relu()\n");
  on_threads(8, [&](int id) {
    for (int i = 0; i < 200; ++i) {
      const at::Tensor x = at::ones({1 + i % 3, 2}) * (id * 1000 + i);
      ASSERT_TRUE(model.run({x}).at(0).equal(x * 2));
    }
  });
}

TEST(Model, LosesNoUpdateOfStateAndKeepsStreamsApart) {
  const Model model =
      load_source("def forward(self, x):\n  self.total = self.total + x\n  return self.total\n");
  const at::Tensor one = at::ones({2});
  on_threads(4, [&](int) {
    const jitney::Stream stream = model.stream();
    for (int i = 1; i <= 200; ++i) {
      model.run({one});
      ASSERT_TRUE(stream.run({one}).at(0).equal(one * i));
    }
  });
  EXPECT_TRUE(model.run({one}).at(0).equal(one * 801));
  model.reset();
  EXPECT_TRUE(model.run({one}).at(0).equal(one));
}

TEST(Threads, CallsAtOnceShareOneBudget) {
  const Model model = load_source("def forward(self):\n  return jitney_test.threads_inside()\n");
  const int budget = jitney::thread_budget();
  const int threads = at::get_num_threads();
  at::set_num_threads(8);
  jitney::set_thread_budget(6);
  EXPECT_EQ(model.call({}).toInt(), 6);
  EXPECT_EQ(at::get_num_threads(), 8);

  std::latch all_inside(4);
  meeting = &all_inside;
  std::atomic<int64_t> helpers = 0;
  on_threads(4, [&](int) { helpers += model.call({}).toInt() - 1; });
  meeting = nullptr;
  EXPECT_LE(helpers, 5);  // Four full teams would add 28.
  jitney::set_thread_budget(budget);
  at::set_num_threads(threads);
}

TEST(Batcher, AnswersEachRequestAndKeepsSequencesApart) {
  const Model model =
      load_source("def forward(self, x):\n  self.total += x\n  return self.total\n");
  jitney::Batcher batcher(model);
  const auto add = [&](const char* sequence, bool start) {
    return batcher.submit({{"x", at::ones({2})}}, {.sequence = sequence, .sequence_start = start});
  };
  add("a", true);
  auto other = add("b", true);
  EXPECT_EQ(add("a", false).get().at(0).value.toTensor()[0].item<float>(), 2);
  EXPECT_EQ(other.get().at(0).value.toTensor()[0].item<float>(), 1);
  EXPECT_THROW(batcher.submit({{"y", at::ones({2})}}).get(), jitney::InputError);
  EXPECT_THROW(add("c", false), jitney::InputError);
}

TEST(Server, ReportsAPortThatIsTaken) {
  const Model model = load_source("def forward(self, x):\n  return x\n");
  jitney::ServerOptions options;
  options.port = 0;
  const jitney::Server first({{"m", model}}, options);
  options.port = first.port();
  EXPECT_EQ(
      message_from<jitney::Error>([&] { const jitney::Server second({{"m", model}}, options); }),
      "cannot listen on 127.0.0.1 port " + std::to_string(first.port()) +
          ": Address already in use; choose another --host or --port");
}

}  // namespace
