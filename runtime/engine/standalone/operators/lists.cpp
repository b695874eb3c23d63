// Lists, tuples and dicts. A dict is a list of its keys and values in turn.
#include "runtime/engine/standalone/known.h"
#include "runtime/engine/standalone/operators/operators.h"

namespace jitney::engine::standalone {
namespace {

constexpr int64_t kMaxItems = 1 << 16;

void freeze(const Value& value, int depth, int64_t& items) {
  const auto* list = std::get_if<ListPtr>(&value);
  if (list == nullptr) return;
  items += std::ssize((*list)->items);
  require(depth < 16 && items <= kMaxItems, "its lists are too large, or nested too deeply");
  (*list)->is_shared = true;
  for (const Value& item : (*list)->items) freeze(item, depth + 1, items);
}

// Marks the lists in a value as unchangeable, before it goes into another list. So no list can come
// to hold itself, or grow beyond a limit inside another.
void nest(const Value& value) {
  int64_t items = 0;
  freeze(value, 0, items);
}

Value list_of(std::span<const Value> items) {
  require(std::ssize(items) <= kMaxItems, "a list is too long");
  std::ranges::for_each(items, nest);
  return make_list({items.begin(), items.end()});
}

// The items of the first argument, which is about to take `more`.
std::vector<Value>& changeable(Arguments& a, std::span<const Value> more = {}) {
  std::ranges::for_each(more, nest);
  require(std::ssize(a.list(0)) + std::ssize(more) <= kMaxItems, "a list is too long");
  List& list = *std::get<ListPtr>(a[0]);
  require(!list.is_shared, "it changes a list that is inside another");
  return list.items;
}

int64_t position(const Arguments& a, size_t i) {
  const int64_t count = std::ssize(a.list(0));
  require(a.integer(i) >= -count && a.integer(i) < count, "a list's index is out of range");
  return a.integer(i) + (a.integer(i) < 0 ? count : 0);
}

Value slice_list(Arguments& a) {
  const std::vector<Value>& items = a.list(0);
  const int64_t count = std::ssize(items);
  const auto bound = [&](size_t i, int64_t absent) {
    const int64_t given = a.is_none(i) ? absent : a.integer(i);
    return std::clamp<int64_t>(given < 0 ? given + count : given, 0, count);
  };
  require(a.integer(3) > 0, "its step is not positive");
  std::vector<Value> kept;
  for (int64_t i = bound(1, 0); i < bound(2, count); i += std::min(a.integer(3), count)) {
    kept.push_back(items[i]);
  }
  return make_list(std::move(kept));
}

Value extend(Arguments& a) {
  const std::vector<Value> more = a.list(1);
  std::vector<Value>& items = changeable(a, more);
  items.insert(items.end(), more.begin(), more.end());
  return a[0];
}

// The position of a key's value, or 0.
size_t find_key(const Arguments& a) {
  const std::vector<Value>& items = a.list(0);
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i] == a[1]) return i + 1;
  }
  return 0;
}

Value set_key(Arguments& a) {
  const std::vector<Value> pair{a[1], a[2]};
  std::vector<Value>& items = changeable(a, pair);
  if (const size_t at = find_key(a); at != 0) {
    items[at] = a[2];
  } else {
    items.insert(items.end(), pair.begin(), pair.end());
  }
  return make_list({});
}

Value make_dict(Arguments& a) {
  Value dict = make_list({});
  for (size_t i = 0; i < a.size(); i += 2) call(a, "_set_item.str", {dict, a[i], a[i + 1]});
  return dict;
}

template <size_t First>
Value every_second(Arguments& a) {
  return call(a, "slice.t", {a[0], int64_t{First}, Value(), int64_t{2}});
}

}  // namespace

std::span<const Lowering> list_operators() {
  constexpr auto kKnown = Lowering::Result::structure;
  static const Lowering table[] = {
      {"prim::ListConstruct prim::TupleConstruct", kKnown,
       [](Arguments& a) { return list_of(a.values()); }},
      {"__getitem__.t prim::TupleIndex", kKnown,
       [](Arguments& a) { return a.list(0)[position(a, 1)]; }},
      {"append.t", kKnown,
       [](Arguments& a) { return changeable(a, {&a[1], 1}).push_back(a[1]), a[0]; }},
      {"_set_item.t", kKnown,
       [](Arguments& a) { return changeable(a, {&a[2], 1})[position(a, 1)] = a[2], a[0]; }},
      {"extend.t add_.t", kKnown, extend},
      {"add.t", kKnown,
       [](Arguments& a) { return call(a, "extend.t", {list_of(a.list(0)), a[1]}); }},
      {"list.t copy.t", kKnown, [](Arguments& a) { return list_of(a.list(0)); }},
      {"slice.t", kKnown, slice_list},
      {"pop.t", kKnown,
       [](Arguments& a) {
         const auto at = changeable(a).begin() + position(a, 1);
         Value item = *at;
         changeable(a).erase(at);
         return item;
       }},
      {"reverse.t", kKnown, [](Arguments& a) { return std::ranges::reverse(changeable(a)), a[0]; }},
      {"prim::DictConstruct", kKnown, make_dict},
      {"_set_item.str _set_item.int", kKnown, set_key},
      {"__getitem__.Dict_str __getitem__.Dict_int", kKnown,
       [](Arguments& a) {
         return require(find_key(a) != 0, "a key is missing"), a.list(0)[find_key(a)];
       }},
      {"__contains__.str __contains__.int", kKnown,
       [](Arguments& a) -> Value { return find_key(a) != 0; }},
      {"len.Dict_str len.Dict_int", kKnown,
       [](Arguments& a) -> Value { return std::ssize(a.list(0)) / 2; }},
      {"keys.str keys.int", kKnown, every_second<0>},
      {"values.str values.int", kKnown, every_second<1>},
  };
  return table;
}

}  // namespace jitney::engine::standalone
