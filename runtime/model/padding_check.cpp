#include "runtime/model/padding_check.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "runtime/common/interruption.h"
#include "runtime/common/values.h"
#include "runtime/model/lone_answer.h"
#include "runtime/model/rows.h"
#include "runtime/verify/inputs.h"
#include "runtime/verify/trial.h"

namespace jitney {
namespace {

// A model may compute otherwise past some length, so padding stays within the checked range. A
// longer row than this gains next to nothing from a batch.
constexpr int64_t kLongestChecked = 128;
constexpr std::chrono::seconds kPaddingCheckLimit{60};

// A call reads each weight once, which adds about as much time as 4 more positions. It also has a
// fixed cost, about that of one position in a model of 10 MB.
int64_t estimate_call_cost(const ModelInfo& info) {
  return 4 + 10'000'000 / std::max<int64_t>(info.weight_bytes, 10'000);
}

const ValueSpec* spec_with_rows(const Model& model, const NamedValue& input) {
  const std::vector<ValueSpec>& specs = model.signature().inputs;
  const auto spec = std::ranges::find(specs, input.name, &ValueSpec::name);
  const bool has_rows = spec != specs.end() && spec->type == "Tensor" && spec->shape &&
                        !spec->shape->empty() && input.value.isTensor();
  return has_rows ? &*spec : nullptr;
}

// The free axes that have the mask's length in the example. If some of them also share its name in
// the signature, the others have that length by chance.
std::map<std::string, Padding::Axes> axes_like(const Model& model, const NamedValues& example,
                                               const NamedValue& mask, const Dim& length) {
  std::map<std::string, Padding::Axes> by_size, by_name;
  for (const NamedValue& input : example) {
    const ValueSpec* spec = spec_with_rows(model, input);
    if (spec == nullptr || !spec->shape) continue;
    for (int64_t axis = 1; axis < std::ssize(*spec->shape); ++axis) {
      const Dim& dim = (*spec->shape)[axis];
      if (dim.size || input.value.toTensor().size(axis) != mask.value.toTensor().size(1)) continue;
      by_size[input.name].push_back(axis);
      if (dim.name == length.name) by_name[input.name].push_back(axis);
    }
  }
  return by_name.size() > 1 ? by_name : by_size;
}

// The likeliest first.
std::vector<Padding> candidate_masks(const Model& model, const NamedValues& example) {
  std::vector<Padding> candidates;
  for (const NamedValue& input : example) {
    const ValueSpec* spec = spec_with_rows(model, input);
    if (spec == nullptr || !spec->shape || spec->shape->size() != 2 || spec->shape->back().size) {
      continue;
    }
    Padding padding{.mask = input.name,
                    .inputs = axes_like(model, example, input, spec->shape->back()),
                    .call_cost = estimate_call_cost(model.info())};
    if (padding.inputs.size() < 2 || input.value.toTensor().numel() == 0) continue;
    for (const NamedValue& other : example) {
      if (!padding.inputs.contains(other.name)) padding.unpadded.push_back(other.name);
    }
    const bool is_named = input.name.find("mask") != std::string::npos;
    const auto place =
        candidates.insert(is_named ? candidates.begin() : candidates.end(), 2, padding);
    place[1].hidden = 1;  // As in torch's `key_padding_mask`.
  }
  return candidates;
}

class PaddingCheck {
 public:
  PaddingCheck(const Model& model, const NamedValues& example, Padding& padding)
      : model_(model), example_(example), padding_(padding) {}

  bool passes() {
    const int64_t given = mask_in(example_).size(1);
    const int64_t small = try_call(row(13, 13, 0)) ? 13 : given;
    std::vector<Row> rows;
    for (const int64_t length : {small, int64_t{1}, int64_t{2}, small / 2 + 1}) {
      add_row(rows, length, length, small);
    }
    add_row(rows, small - 2, 3, small);  // The client has padded this one itself.
    if (rows.size() < 2 || !find_output_lengths(rows)) return false;
    if (!agree(rows, /*with_zeros=*/false) || !agree(rows, /*with_zeros=*/true)) return false;

    padding_.longest = rows.front().length;
    std::ranges::sort(rows, {}, &Row::length);
    padding_.shortest = rows.front().length;
    rows.resize(1);
    for (int64_t length = std::max(kLongestChecked, given); length > small; length /= 2) {
      if (!add_row(rows, length, length, length)) continue;
      add_row(rows, length / 3 + 1, length / 3 + 1, length);
      std::ranges::sort(rows, std::greater(), &Row::length);
      if (agree(rows, /*with_zeros=*/true)) padding_.longest = length;
      break;
    }
    return true;
  }

 private:
  struct Row {
    int64_t length = 0;
    NamedValues wide;  // At the batch's length, with data in place of zeros under the mask.
    LoneAnswer alone;
  };

  [[nodiscard]] const at::Tensor& mask_in(const NamedValues& inputs) const {
    return std::ranges::find(inputs, padding_.mask, &NamedValue::name)->value.toTensor();
  }

  [[nodiscard]] std::optional<c10::IValue> try_call(NamedValues inputs) const {
    try {
      return model_.call_flat(std::move(inputs));
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // One row of the example at this length, shifted, whose mask keeps `kept` positions.
  [[nodiscard]] NamedValues row(int64_t length, int64_t kept, int64_t shift) const {
    NamedValues inputs = example_;
    std::vector<verify::Axis> resized;
    for (NamedValue& input : inputs) {
      if (spec_with_rows(model_, input) == nullptr) continue;
      input.value = input.value.toTensor().slice(0, 0, 1);
      if (!padding_.inputs.contains(input.name)) continue;
      for (const int64_t axis : padding_.inputs.at(input.name)) {
        input.value = input.value.toTensor().roll(shift, axis);
        resized.emplace_back(input.name, axis);
      }
    }
    inputs = verify::resized_and_varied(std::move(inputs), resized, length);
    mask_in(inputs).fill_(padding_.hidden).slice(1, 0, kept).fill_(1 - padding_.hidden);
    return inputs;
  }

  bool add_row(std::vector<Row>& rows, int64_t length, int64_t kept, int64_t batch_length) const {
    if (length < kept || length > batch_length) return false;
    const NamedValues wide = row(batch_length, kept, std::ssize(rows));
    NamedValues own = wide;
    for (auto& [name, value] : own) {
      if (!padding_.inputs.contains(name)) continue;
      value = first_positions(value.toTensor(), padding_.inputs.at(name), length).contiguous();
    }
    const std::optional<c10::IValue> result = try_call(own);
    if (result) rows.push_back({length, wide, {{own}, *result}});
    return result.has_value();
  }

  // An output's axis has the length if it has it in every row. agree() refuses any other change.
  bool find_output_lengths(const std::vector<Row>& rows) {
    if (rows[0].length != mask_in(rows[0].wide).size(1)) return false;
    for (const Row& each : rows) {
      size_t index = 0;
      map_tensors(each.alone.result, [&](const at::Tensor& output) {
        if (index == padding_.outputs.size()) {
          Padding::Axes& all = padding_.outputs.emplace_back();
          for (int64_t axis = 1; axis < output.dim(); ++axis) all.push_back(axis);
        }
        std::erase_if(padding_.outputs[index++], [&](int64_t axis) {
          return axis >= output.dim() || output.size(axis) != each.length;
        });
        return output;
      });
    }
    return true;
  }

  // The first row is the longest.
  bool agree(std::vector<Row>& rows, bool with_zeros) const {
    NamedValues batch = rows.front().wide;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (spec_with_rows(model_, batch[i]) == nullptr) continue;
      std::vector<at::Tensor> parts;
      parts.reserve(rows.size());
      for (const Row& each : rows) {
        parts.push_back((with_zeros ? each.alone.calls.front() : each.wide)[i].value.toTensor());
      }
      batch[i].value = with_zeros && padding_.inputs.contains(batch[i].name)
                           ? padding_.concatenate(batch[i].name, parts, rows.front().length)
                           : at::cat(parts);
    }
    const std::optional<c10::IValue> result = try_call(batch);
    if (!result || !splits_into(*result, std::ssize(rows))) return false;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const c10::IValue own = padding_.trimmed(take_rows(*result, i, 1), rows[i].length);
      if (!rows[i].alone.matches(own, perturber_)) return false;
    }
    return true;
  }

  const Model& model_;
  const NamedValues& example_;
  Padding& padding_;
  verify::Perturber perturber_ = perturbing_weights(model_);
};

}  // namespace

std::optional<Padding> find_padding(const Model& model, const NamedValues& example) {
  std::vector<Padding> candidates = candidate_masks(model, example);
  if (candidates.empty() || !model.info().data_branch.empty()) return std::nullopt;
  const TimeLimit limited(kPaddingCheckLimit);
  verify::Trial trial;
  trial.limit_loops();
  for (Padding& padding : candidates) {
    try {
      if (PaddingCheck(model, example, padding).passes()) return std::move(padding);
    } catch (const std::exception&) {
      continue;  // It ran out of time or memory, or its outputs change their form with the length.
    }
  }
  return std::nullopt;
}

}  // namespace jitney
