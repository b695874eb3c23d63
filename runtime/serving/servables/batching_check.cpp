#include "runtime/serving/servables/batching_check.h"

#include <algorithm>

#include "runtime/common/interruption.h"
#include "runtime/common/text.h"
#include "runtime/model/lone_answer.h"
#include "runtime/model/padding_check.h"
#include "runtime/model/text_input.h"
#include "runtime/serving/scheduling/job.h"
#include "runtime/serving/scheduling/merging.h"
#include "runtime/serving/servables/probing.h"
#include "runtime/serving/servables/sequence_check.h"
#include "runtime/verify/inputs.h"
#include "runtime/verify/trial.h"

namespace jitney::serving {
namespace {

using namespace std::chrono_literals;

// The first calls of a model check its rewrites, fill caches and start threads.
constexpr int kWarmUpCalls = 3;
// Larger batches are tried as long as the next one is likely to take less than this.
constexpr auto kMaxTrial = 1s;
constexpr const char* kNoExample = "it has no example to check batches with; see --input";

// Returns a reason against batching that the signature or the graph shows, if there is one.
std::optional<std::string> find_obstacle(const Model& model, const Merger& merger) {
  const ModelInfo& info = model.info();
  bool rows = false;
  for (const ValueSpec& spec : model.signature().inputs) {
    if (!merger.has_rows({spec.name, at::Tensor()}) || (spec.optional && !spec.shape)) continue;
    if (!spec.shape) return c10::str("the shape of '", spec.name, "' is not known; see --input");
    if (spec.shape->front().size) return c10::str("'", spec.name, "' has a fixed leading size");
    rows = true;
  }
  if (!rows) return "it has no input with a leading dimension";
  if (!info.data_branch.empty())
    return "it may branch on its inputs' values, at " + info.data_branch;
  return std::nullopt;
}

// Requests of one row each, far apart in their values.
std::vector<NamedValues> single_rows(const NamedValues& example, const Merger& merger) {
  std::vector<NamedValues> rows;
  for (size_t i = 0; i < example.size(); ++i) {
    if (!merger.has_rows(example[i])) continue;
    const std::vector<at::Tensor> values = verify::distant_rows(example[i].value.toTensor());
    rows.resize(values.size(), example);
    for (size_t row = 0; row < rows.size(); ++row) rows[row][i].value = values[row].contiguous();
  }
  return rows;
}

// Runs batches of growing size, and compares each row with its result alone. Returns the first
// problem.
std::optional<std::string> try_batches(const Model& model, const Prober& prober,
                                       const Merger& merger, const NamedValues& example,
                                       int64_t max_rows) {
  if (!merger.rows_of(example)) return "its inputs differ in their leading size";
  verify::Trial trial;
  std::ignore = prober.try_call(example);
  trial.limit_loops();
  const verify::Perturber perturber = perturbing_weights(model);
  std::vector<LoneAnswer> singles;
  for (NamedValues& row : single_rows(example, merger)) {
    const auto result = prober.try_call(row);
    if (result && !splits_into(*result, 1))
      return "its outputs do not all have a row for each input row";
    if (result) singles.push_back({{std::move(row)}, *result});
  }
  if (singles.size() < 2) return "it fails on single rows, so batches cannot be checked";

  for (int64_t rows = 2;; rows = std::min(max_rows, rows == 2 ? int64_t{5} : 4 * rows)) {
    const auto single = [&](int64_t i) -> LoneAnswer& {
      return singles[(i + rows) % singles.size()];
    };
    std::vector<const NamedValues*> requests(rows);
    for (int64_t i = 0; i < rows; ++i) requests[i] = &single(i).calls.front();
    const auto start = Clock::now();
    const auto result = prober.try_call(merger.merge(requests));
    const auto took = Clock::now() - start;
    if (!result || !splits_into(*result, rows)) return c10::str("it does not take ", rows, " rows");
    for (int64_t i = 0; i < rows; ++i) {
      if (!single(i).matches(take_rows(*result, i, 1), perturber)) {
        return "a row's answer depends on the others in its batch";
      }
    }
    if (rows >= max_rows || (rows > 2 && 4 * took > kMaxTrial)) return std::nullopt;
  }
}

BatchingPlan plan_for_text(const TextInput& text) {
  const Padding* padding = text.padding();
  if (padding == nullptr) {
    return {{false, "a check could not show that padding leaves its answers unchanged"}};
  }
  return {{true, "each text's answer is the same alone and in a padded batch"}, *padding};
}

// Forcing does not apply here, since merging needs what the check finds out about the state.
BatchingPlan plan_for_state(const Model& model, const Prober& prober,
                            const std::optional<NamedValues>& example) {
  const Merger merger(model);
  std::optional<std::string> problem = find_obstacle(model, merger);
  if (!problem && !(example && merger.rows_of(*example))) problem = kNoExample;
  if (!problem && example) {
    try {
      const TimeLimit limited(prober.limit());
      verify::Trial trial;
      std::ignore = prober.try_call(*example);
      trial.limit_loops();
      BatchingPlan plan{{true, "each sequence's answers are the same alone and beside others"}};
      plan.state =
          std::make_shared<StateLayout>(check_sequences(model, single_rows(*example, merger)));
      return plan;
    } catch (const InputError&) {
      problem = "it fails on batches of sequences";
    } catch (const std::exception& error) {
      problem = message_of(error);
    }
  }
  return {{false, "it has state, and each sequence runs by itself, since " + problem.value_or("")}};
}

}  // namespace

BatchingPlan warm_up_and_check_batching(const Model& model, const QueueOptions& options) {
  if (options.max_batch_size < 1 || options.max_requests < 1 || options.max_sequences < 1) {
    fail<Error>("max_batch_size and the limits on requests and sequences must be at least 1");
  }
  model.require_chosen_method();
  const Prober prober(model, options);
  const std::optional<NamedValues> example = prober.find_example();
  for (int i = 1; i < kWarmUpCalls && example; ++i) std::ignore = prober.try_call(*example);

  if (options.batching == Batching::never || options.max_batch_size == 1) {
    return {{false, "batching is turned off"}};
  }
  if (model.stateful()) return plan_for_state(model, prober, example);
  if (model.text_input() != nullptr) return plan_for_text(*model.text_input());
  const Merger merger(model);
  const bool forced = options.batching == Batching::always;
  std::optional<std::string> problem = forced ? std::nullopt : find_obstacle(model, merger);
  if (!problem && example)
    problem = try_batches(model, prober, merger, *example, options.max_batch_size);
  if (!problem && !example) problem = kNoExample;
  if (problem && forced) return {{true, "batching is forced, although " + *problem}};
  if (problem || !example) return {{false, problem.value_or("")}};
  BatchingPlan plan{
      {true, forced ? "batching is forced" : "each row's answer is the same alone and in a batch"}};
  plan.padding = find_padding(model, *example);
  if (plan.padding) {
    plan.decision.reason += c10::str(", also when '", plan.padding->mask,
                                     "' hides padding up to a length of ", plan.padding->longest);
  }
  return plan;
}

}  // namespace jitney::serving
