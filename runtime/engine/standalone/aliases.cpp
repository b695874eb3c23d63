#include "runtime/engine/standalone/aliases.h"

#include "runtime/engine/standalone/known.h"

namespace jitney::engine::standalone {

namespace {

// `whole`, with `part` at every `step`th position from `start` on.
Node* with_part(Arguments& a, Node* whole, Node* part, int64_t axis, int64_t start, int64_t step) {
  const int64_t size = whole->sizes[axis];
  const int64_t length = part->sizes[axis];
  if (step > 1) {
    require(size <= 1 << 20, "it writes with a step along a very long axis");
    std::vector<Value> sources(size);
    for (int64_t i = 0; i < size; ++i) sources[i] = i;
    for (int64_t i = 0; i < length; ++i) sources[start + i * step] = size + i;
    const Value both = a.graph.concat({whole, part}, axis);
    return a.tensor(
        call(a, "index_select", {both, axis, tensor_of(make_list(std::move(sources)))}));
  }
  std::vector<Node*> parts{part};
  if (start > 0) parts.insert(parts.begin(), a.graph.slice(whole, axis, 0, start));
  if (start + length < size) {
    parts.push_back(a.graph.slice(whole, axis, start + length, size - start - length));
  }
  return a.graph.concat(std::move(parts), axis);
}

}  // namespace

const void* identity_of(const Value& tensor) {
  if (const auto* constant = std::get_if<ConstantPtr>(&tensor)) return constant->get();
  return std::get<Node*>(tensor);
}

Aliases::Entry& Aliases::entry_of(const Value& tensor) {
  return entries_.try_emplace(identity_of(tensor), Entry{tensor, memories_++}).first->second;
}

void Aliases::add_view(const Statement& statement, std::span<const Value> inputs,
                       const Value& result) {
  if (!is_tensor(inputs[0])) {  // The views of several tensors count as views of none.
    return for_each_tensor(result, [&](const Value& view) { entry_of(view).may_be_copy = true; });
  }
  const std::string_view name = statement.name;
  const bool has_format =
      name == "aten::contiguous" ||
      (name.starts_with("aten::to.") && std::holds_alternative<int64_t>(inputs.back()));
  const Dims& sizes = Arguments::sizes_of(inputs[0]);
  for_each_tensor(result, [&](const Value& view) {
    if (Arguments::dtype_of(view) != Arguments::dtype_of(inputs[0])) return;
    Entry& entry = entry_of(view);
    entry.may_be_copy = entry.may_be_copy || has_format;
    if (identity_of(view) == identity_of(inputs[0])) return;
    entry.memory = entry_of(inputs[0]).memory;
    const bool selects = name == "aten::select.int";
    const bool slices = name == "aten::slice.Tensor";
    if (!selects && !slices && name != "aten::narrow") return;
    const int64_t axis = Arguments::wrap_axis(std::get<int64_t>(inputs[1]), sizes.size());
    const auto* given = std::get_if<int64_t>(&inputs[2]);
    const int64_t start = given == nullptr ? 0
                          : *given < 0     ? std::max<int64_t>(*given + sizes[axis], 0)
                                           : *given;
    entry.window = {inputs[0], axis, start, selects ? 1 : Arguments::sizes_of(view)[axis],
                    slices ? std::get<int64_t>(inputs[4]) : 1};
  });
}

void Aliases::write(Graph& graph, Value target, Node* fresh, std::span<Value> live) {
  constexpr const char* kReason = "it writes to a tensor that another one may share memory with";
  CallArguments a(graph, {});
  std::map<const void*, Node*> replacements;
  const int memory = entry_of(target).memory;
  for (;;) {
    const Entry& old = entry_of(target);
    replacements[identity_of(target)] = fresh;
    Entry& renewed = entry_of(fresh);
    renewed.memory = memory;
    if (!old.window) break;
    const auto& [whole, axis, start, length, step] = *old.window;
    Node* before = a.tensor(whole);
    Node* part = graph.reshape(a.tensor(fresh), before->sizes.with(axis, length));
    fresh = with_part(a, before, part, axis, start, step);
    renewed.window = {fresh, axis, start, length, step};
    require(!old.may_be_copy, kReason);
    target = whole;
  }
  for (Value& value : live) {
    for_each_tensor(value, [&](Value& tensor) {
      const auto entry = entries_.find(identity_of(tensor));
      if (entry == entries_.end() || entry->second.memory != memory) return;
      const auto replacement = replacements.find(entry->first);
      require(replacement != replacements.end() && !entry->second.may_be_copy, kReason);
      tensor = replacement->second;
    });
  }
}

bool Aliases::may_share_memory(const Value& first, const Value& second) const {
  const auto left = entries_.find(identity_of(first));
  const auto right = entries_.find(identity_of(second));
  return identity_of(first) == identity_of(second) ||
         (left != entries_.end() && right != entries_.end() &&
          left->second.memory == right->second.memory);
}

void Aliases::rename(const std::map<const void*, Node*>& inputs) {
  std::map<const void*, Entry> kept;
  for (const auto& [identity, entry] : entries_) {
    const auto input = inputs.find(identity);
    if (input == inputs.end() && std::holds_alternative<Node*>(entry.tensor)) continue;
    const Value tensor = input == inputs.end() ? entry.tensor : input->second;
    kept.emplace(identity_of(tensor), Entry{tensor, entry.memory, std::nullopt, entry.may_be_copy});
  }
  entries_ = std::move(kept);
}

}  // namespace jitney::engine::standalone
