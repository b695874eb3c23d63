#include "runtime/serving/servables/sequence_check.h"

#include "runtime/model/lone_answer.h"
#include "runtime/serving/scheduling/merging.h"

namespace jitney::serving {
namespace {

constexpr size_t kCheckedSequences = 5;
// The sequences that make each step together, as a range. The others make it alone. Neighbours
// change, and the last step shows that the states were split rightly.
constexpr std::pair<size_t, size_t> kMergedSteps[] = {{0, 0}, {0, 5}, {1, 3}, {2, 5},
                                                      {0, 5}, {0, 2}, {0, 0}};

bool takes(const Model& model, const NamedValues& inputs) {
  try {
    std::ignore = model.stream().call_flat(inputs);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

StateLayout find_layout(const Model& model, const std::vector<NamedValues>& rows) {
  std::vector<std::vector<c10::IValue>> states;
  std::vector<const NamedValues*> requests;
  for (size_t count = 1; count <= 3; ++count) {
    // The newest row comes first, so that a state which keeps only the first row differs too.
    requests.insert(requests.begin(), &rows[count % rows.size()]);
    const Model stream = model.stream();
    for (int step = 0; step < 2; ++step) {
      std::ignore = stream.call_flat(Merger(model).merge(requests));
    }
    states.push_back(stream.state());
  }
  std::optional<StateLayout> layout = StateLayout::find(states);
  if (!layout) throw Error("a part of that state has no batch axis");
  return std::move(*layout);
}

}  // namespace

StateLayout check_sequences(const Model& model, std::vector<NamedValues> rows) {
  std::erase_if(rows, [&](const NamedValues& row) { return !takes(model, row); });
  if (rows.size() < 2) throw Error("it fails on single rows");
  StateLayout layout = find_layout(model, rows);

  const verify::Perturber perturber = perturbing_weights(model);
  std::vector<Model> alone, together;
  std::vector<std::vector<NamedValues>> calls(kCheckedSequences);
  for (size_t i = 0; i < kCheckedSequences; ++i) {
    alone.push_back(model.stream());
    together.push_back(model.stream());
  }
  for (const auto& [first, end] : kMergedSteps) {
    std::vector<const NamedValues*> requests;
    std::vector<const Model*> streams;
    for (size_t i = 0; i < kCheckedSequences; ++i) {
      calls[i].push_back(rows[(i + calls[i].size()) % rows.size()]);
      if (i < first || i >= end) continue;
      const std::string form = layout.form_of(together[i], 1);
      if (form.empty() || form != layout.form_of(together[first], 1)) {
        throw Error("the form of that state differs between steps or sequences");
      }
      requests.push_back(&calls[i].back());
      streams.push_back(&together[i]);
    }
    const c10::IValue merged = streams.empty()
                                   ? c10::IValue()
                                   : layout.step(streams, std::vector<int64_t>(streams.size(), 1),
                                                 Merger(model).merge(requests));
    for (size_t i = 0; i < kCheckedSequences; ++i) {
      const c10::IValue actual = i >= first && i < end
                                     ? take_rows(merged, static_cast<int64_t>(i - first), 1)
                                     : together[i].call_flat(calls[i].back());
      const c10::IValue expected = alone[i].call_flat(calls[i].back());
      if (!LoneAnswer{calls[i], expected}.matches(actual, perturber)) {
        throw Error("a sequence's answers depend on the others in its batch");
      }
    }
  }
  return layout;
}

}  // namespace jitney::serving
