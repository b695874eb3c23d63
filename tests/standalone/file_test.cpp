// Changes the compatibility files at random, mends their checksums, and loads and runs them. That
// may fail, but it must not crash or upset a sanitizer.
// JITNEY_FUZZ_RUNS and JITNEY_FUZZ_SEED make a longer or another search.
#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "jitney/engine.h"
#include "runtime/engine/standalone/model.h"

namespace {

namespace standalone = jitney::engine::standalone;

int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text == nullptr ? usual : std::stoi(text);
}

class Mutator {
 public:
  Mutator(const std::string& file, int seed) : random_(seed) {
    uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    header_ = file.substr(8, length);
    data_ = file.substr(8 + length);
    program_ = header_.find(R"("program":)");
    const std::string mark = R"(\"op\":\")";
    for (size_t at = 0; (at = header_.find(mark, at)) != std::string::npos;) {
      at += mark.size();
      operators_.emplace_back(at, header_.find('\\', at) - at);
    }
  }

  std::string next() {
    std::string header = header_;
    std::string data = data_;
    const size_t kind = below(20);
    if (kind < 3) {
      const auto [at, length] = operators_[below(operators_.size())];
      const auto [from, count] = operators_[below(operators_.size())];
      header.replace(at, length, header_, from, count);
    }
    if (kind == 3) header[below(header.size())] = static_cast<char>(below(256));
    if (kind == 4) header.erase(below(header.size()), below(40));
    for (int i = 0; kind == 5 && i < 30; ++i)
      data[below(data.size())] = static_cast<char>(below(256));
    for (size_t i = 0, count = kind > 5 ? 1 + below(3) : below(2); i < count; ++i)
      change_number(header);
    header.append(63 - (header.size() + 7) % 64, ' ');
    const uint64_t length = header.size();
    std::string file = std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
    if (below(100) == 0) file.resize(below(file.size()));
    standalone::update_checksum(file);
    return file;
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  // Half of the changes fall among the constants, where sizes, axes and strides are.
  void change_number(std::string& header) {
    static const char* const kValues[] = {"0",
                                          "1",
                                          "-1",
                                          "2",
                                          "3",
                                          "-2",
                                          "7",
                                          "64",
                                          "100000",
                                          "2147483647",
                                          "-2147483648",
                                          "4294967296",
                                          "4611686018427387904",
                                          "9223372036854775807",
                                          "-9223372036854775808",
                                          "null",
                                          "true",
                                          "[]",
                                          "[1,2]",
                                          "[[0]]",
                                          R"(\"a\")",
                                          R"({\"float\":\"nan\"})",
                                          R"({\"float\":\"1e300\"})",
                                          R"({\"float\":\"0.5\"})",
                                          R"({\"tensor\":\"1\"})"};
    const size_t constants = header_.find(R"(\"constants\")");
    const size_t start = below(2) == 0 ? constants + below(header_.find(R"(\"body\")") - constants)
                                       : program_ + below(header_.size() - program_);
    const size_t at = header.find_first_of("0123456789", start);
    const size_t end = header.find_first_not_of("0123456789", at);
    if (end == std::string::npos || end - at > 9) return;
    const int64_t near =
        std::stoll(header.substr(at, end - at)) + static_cast<int64_t>(below(9)) - 4;
    header.replace(at, end - at,
                   below(2) == 0 ? std::to_string(near) : kValues[below(std::size(kValues))]);
  }

  std::mt19937_64 random_;
  std::string header_, data_;
  size_t program_;
  std::vector<std::pair<size_t, size_t>> operators_;
};

struct Outcomes {
  int unloaded = 0, refused = 0, answered = 0;
};

void load_and_run(const std::string& file, const standalone::Model& original, Outcomes& outcomes) {
  jitney_model* model = nullptr;
  jitney_stream* stream = nullptr;
  if (jitney_model_load_memory(file.data(), file.size(), &model) != JITNEY_OK) {
    ++outcomes.unloaded;
    return;
  }
  ASSERT_EQ(jitney_stream_create(model, 1, &stream), JITNEY_OK);
  jitney_stream_limit_memory(stream, 4 << 20);
  std::vector<jitney_tensor> inputs;
  for (const auto& x : original.check_inputs) {
    jitney_tensor& to = inputs.emplace_back(jitney_tensor{static_cast<uint8_t>(x->dtype),
                                                          x->sizes.size(),
                                                          {},
                                                          const_cast<void*>(x->pin()),
                                                          SIZE_MAX});
    std::ranges::copy(x->sizes, to.shape);
  }
  size_t count = 0;
  jitney_model_outputs(model, &count);
  std::vector<jitney_tensor> outputs(count);
  std::vector<std::vector<char>> buffers(count);
  bool has_answered = false;
  for (int call = 0; call < 4; ++call) {
    const jitney_status status =
        jitney_run(stream, inputs.data(), inputs.size(), outputs.data(), count);
    has_answered = has_answered || status == JITNEY_OK;
    if (status != JITNEY_OK && status != JITNEY_SMALL_BUFFER) break;
    for (size_t i = 0; i < count; ++i) {
      buffers[i] = std::vector<char>(std::min<size_t>(jitney_tensor_bytes(&outputs[i]), 4 << 20));
      outputs[i].data = buffers[i].data(), outputs[i].bytes = buffers[i].size();
    }
  }
  ++(has_answered ? outcomes.answered : outcomes.refused);
  jitney_model_free(model);
  jitney_stream_free(stream);
}

class CompiledFile : public testing::TestWithParam<const char*> {
 protected:
  std::filesystem::path path_ =
      std::filesystem::path(JITNEY_FIXTURES) / (GetParam() + std::string(".jitney"));
};

TEST_P(CompiledFile, GivesItsStoredAnswer) {
  jitney_model* model = nullptr;
  ASSERT_EQ(jitney_model_load(path_.c_str(), &model), JITNEY_OK) << jitney_error_message();
  EXPECT_EQ(jitney_model_check(model), JITNEY_OK) << jitney_error_message();
  jitney_model_free(model);
}

TEST_P(CompiledFile, SurvivesRandomChanges) {
  std::string file(std::filesystem::file_size(path_), '\0');
  std::ifstream(path_, std::ios::binary).read(file.data(), std::ssize(file));
  const standalone::Model original(standalone::Container::from_memory(file));
  Mutator mutator(file, setting("JITNEY_FUZZ_SEED", 0));
  const int runs = setting("JITNEY_FUZZ_RUNS", 300);
  Outcomes outcomes;
  for (int run = 0; run < runs; ++run) load_and_run(mutator.next(), original, outcomes);
  EXPECT_GT(std::min({outcomes.unloaded, outcomes.refused, outcomes.answered}), runs / 50);
}

INSTANTIATE_TEST_SUITE_P(Version1, CompiledFile,
                         testing::Values("signature", "packed_4", "static", "control", "layers",
                                         "operators"),
                         [](const auto& info) { return info.param; });

}  // namespace
