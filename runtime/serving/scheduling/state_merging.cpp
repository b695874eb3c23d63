#include "runtime/serving/scheduling/state_merging.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/model/rows.h"

namespace jitney::serving {
namespace {

using c10::IValue;

// A value without rows is compared before each batch, as a step counter is.
constexpr size_t kMaxSharedBytes = 4096;

void add_members(at::ArrayRef<IValue> values, std::vector<IValue>& members) {
  for (const IValue& value : values) {
    if (value.isTuple()) {
      add_members(value.toTupleRef().elements().asArrayRef(), members);
    } else if (value.isList()) {
      add_members(value.toListRef(), members);
    } else {
      members.push_back(value);
    }
  }
}

std::vector<IValue> members_of(at::ArrayRef<IValue> state) {
  std::vector<IValue> members;
  add_members(state, members);
  return members;
}

// Copies the containers of `state`, and fills them with next() in the order of members_of().
template <class F>
std::vector<IValue> with_members(at::ArrayRef<IValue> state, F& next) {
  std::vector<IValue> values;
  for (const IValue& value : state) {
    if (value.isTuple()) {
      const c10::ivalue::Tuple& tuple = value.toTupleRef();
      values.emplace_back(c10::ivalue::Tuple::createNamed(
          with_members(tuple.elements().asArrayRef(), next), tuple.type()));
    } else if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (IValue& member : with_members(value.toListRef(), next)) {
        list.push_back(std::move(member));
      }
      values.emplace_back(std::move(list));
    } else {
      values.push_back(next());
    }
  }
  return values;
}

bool is_plain_tensor(const IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& x = value.toTensor();
  return x.defined() && x.layout() == at::kStrided && !x.is_nested() && !x.is_quantized();
}

template <class T>
void append_bytes(std::string& form, T value) {
  form.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_containers(std::string& form, at::ArrayRef<IValue> values) {
  append_bytes(form, values.size());
  for (const IValue& value : values) {
    if (value.isTuple()) append_containers(form, value.toTupleRef().elements().asArrayRef());
    if (value.isList()) append_containers(form, value.toListRef());
  }
}

void append_shape(std::string& form, const at::Tensor& tensor, int64_t except_axis) {
  append_bytes(form, tensor.scalar_type());
  append_bytes(form, tensor.dim());
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (axis != except_axis) append_bytes(form, tensor.size(axis));
  }
}

// The whole content of a small value, or std::nullopt for a large one or an object.
std::optional<std::string> content_of(const IValue& value) {
  std::string content;
  if (is_plain_tensor(value) && value.toTensor().nbytes() <= kMaxSharedBytes) {
    const at::Tensor dense = value.toTensor().cpu().contiguous();
    append_shape(content = "t", dense, -1);
    if (dense.numel() == 0) return content;
    return content.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  if (value.isNone()) return "n";
  if (value.isBool()) return value.toBool() ? "1" : "0";
  if (value.isInt()) append_bytes(content = "i", value.toInt());
  if (value.isDouble()) append_bytes(content = "d", value.toDouble());
  return content.empty() ? std::nullopt : std::optional(content);
}

// A view would keep the whole batch alive. On a small state, narrow_copy() spends most of its time
// in the dispatcher.
at::Tensor copy_of_rows(const at::Tensor& dense, int64_t axis, int64_t first, int64_t count) {
  if (!dense.is_cpu() || dense.numel() == 0) return dense.narrow_copy(axis, first, count);
  at::DimVector sizes(dense.sizes());
  sizes[axis] = count;
  at::Tensor copy = at::detail::empty_cpu(sizes, dense.scalar_type());
  const int64_t row = c10::multiply_integers(dense.sizes().slice(axis + 1)) * dense.element_size();
  const int64_t runs = c10::multiply_integers(dense.sizes().slice(0, axis));
  for (int64_t run = 0; run < runs; ++run) {
    std::memcpy(
        static_cast<char*>(copy.mutable_data_ptr()) + run * count * row,
        static_cast<const char*>(dense.const_data_ptr()) + (run * dense.size(axis) + first) * row,
        count * row);
  }
  return copy;
}

// An exported model keeps its numbers in tensors.
bool is_count(const IValue& value, int64_t rows) {
  if (!is_plain_tensor(value)) return value.isInt() && value.toInt() == rows;
  const at::Tensor& x = value.toTensor();
  return x.dim() == 0 && x.scalar_type() == at::kLong && x.item<int64_t>() == rows;
}

IValue count_like(const IValue& count, int64_t rows) {
  return count.isInt() ? IValue(rows) : count.toTensor().new_full({}, rows);
}

IValue own_copy(const IValue& value) { return value.isTensor() ? value.toTensor().clone() : value; }

}  // namespace

std::optional<StateLayout::Part> StateLayout::part_for(const Values& by_rows) {
  const auto for_all = [&](const auto& test) {
    int64_t rows = 0;
    return std::ranges::all_of(by_rows, [&](const IValue& value) { return test(value, ++rows); });
  };
  if (for_all(is_count)) {
    return Part{Part::Kind::row_count};
  }
  const IValue& first = by_rows.front();
  for (int64_t axis = 0; is_plain_tensor(first) && axis < first.toTensor().dim(); ++axis) {
    std::vector<int64_t> sizes = first.toTensor().sizes().vec();
    const auto has_rows = [&](const IValue& x, int64_t rows) {
      sizes[axis] = rows;
      return is_plain_tensor(x) && x.toTensor().sizes() == sizes;
    };
    if (for_all(has_rows)) return Part{Part::Kind::rows, axis};
  }
  const std::optional<std::string> content = content_of(first);
  const auto is_same = [&](const IValue& x, int64_t) { return content_of(x) == content; };
  return content && for_all(is_same) ? std::optional(Part{Part::Kind::shared}) : std::nullopt;
}

std::optional<StateLayout> StateLayout::find(std::span<const std::vector<IValue>> states) {
  std::vector<Values> members;
  for (const Values& state : states) {
    if (members.emplace_back(members_of(state)).size() != members.front().size()) return {};
  }
  StateLayout layout;
  for (size_t i = 0; i < members.front().size(); ++i) {
    Values by_rows;
    for (const Values& each : members) by_rows.push_back(each[i]);
    const std::optional<Part> part = part_for(by_rows);
    if (!part) return std::nullopt;
    layout.parts_.push_back(*part);
  }
  // A backend that cannot show its state gives no values.
  return layout.parts_.empty() ? std::nullopt : std::optional(std::move(layout));
}

bool StateLayout::fits(const Values& values, int64_t rows) const {
  return std::ranges::equal(values, parts_, [&](const IValue& value, const Part& part) {
    if (part.kind == Part::Kind::shared) return content_of(value).has_value();
    if (part.kind == Part::Kind::row_count) return is_count(value, rows);
    return is_plain_tensor(value) && part.axis < value.toTensor().dim() &&
           value.toTensor().size(part.axis) == rows;
  });
}

std::string StateLayout::form_of(const Model& stream, int64_t rows) const {
  const Values state = stream.state();
  const Values values = members_of(state);
  std::string form;
  if (!fits(values, rows)) return form;
  append_containers(form, state);
  for (size_t i = 0; i < values.size(); ++i) {
    const Part& part = parts_[i];
    if (part.kind == Part::Kind::rows) append_shape(form, values[i].toTensor(), part.axis);
    if (part.kind == Part::Kind::shared) form += content_of(values[i]).value_or("");
  }
  return form;
}

IValue StateLayout::step(std::span<const Model* const> streams, std::span<const int64_t> rows,
                         NamedValues inputs) const {
  const c10::AutoGradMode no_grad(false);
  const int64_t total = std::reduce(rows.begin(), rows.end());
  std::vector<Values> own;
  own.reserve(streams.size());
  for (const Model* stream : streams) own.push_back(members_of(stream->state()));
  size_t index = 0;
  auto merged = [&]() -> IValue {
    const size_t i = index++;
    if (parts_[i].kind == Part::Kind::row_count) return count_like(own.front()[i], total);
    if (parts_[i].kind == Part::Kind::shared) return own_copy(own.front()[i]);
    std::vector<at::Tensor> tensors;
    tensors.reserve(own.size());
    for (const Values& values : own) tensors.push_back(values[i].toTensor());
    return at::cat(tensors, parts_[i].axis);
  };

  // The first stream carries the merged state, since a new stream would cost more than a step.
  const Model& carrier = *streams.front();
  const Values before = carrier.state();
  IValue result;
  std::vector<Values> states;
  try {
    carrier.set_state(with_members(before, merged));
    result = carrier.call_flat(std::move(inputs));
    const Values after = carrier.state();
    Values values = members_of(after);
    if (!splits_into(result, total) || !fits(values, total))
      throw Error("its outputs or its state do not have a row for each input row");
    for (IValue& value : values) {
      if (value.isTensor()) value = value.toTensor().resolve_conj().resolve_neg().contiguous();
    }
    int64_t first = 0;
    for (const int64_t count : rows) {
      index = 0;
      auto taken = [&]() -> IValue {
        const size_t i = index++;
        if (parts_[i].kind == Part::Kind::row_count) return count_like(values[i], count);
        if (parts_[i].kind == Part::Kind::shared) return own_copy(values[i]);
        return copy_of_rows(values[i].toTensor(), parts_[i].axis, first, count);
      };
      states.push_back(with_members(after, taken));
      first += count;
    }
  } catch (...) {
    carrier.set_state(before);
    throw;
  }
  for (size_t i = 0; i < streams.size(); ++i) streams[i]->set_state(states[i]);
  return result;
}

}  // namespace jitney::serving
