#include "runtime/backends/aotinductor/call_spec.h"

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>

#include "jitney/loading.h"
#include "runtime/backends/program/interface.h"
#include "runtime/common/flat_names.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

namespace jitney::aotinductor {
namespace {

using Names = std::vector<std::string>;

const json::array& children_of(const json::value& tree) {
  return tree.at("children_spec").as_array();
}

bool is_leaf(const json::value& tree) { return tree.at("type").is_null(); }

// The keys of a dict, or of a class that acts as a dict. Empty for a sequence.
json::array keys_of(const json::value& tree) {
  const json::value& context = tree.at("context");
  if (!context.is_string() || !context.get_string().starts_with('[')) return {};
  const json::array keys = parse_json(context.get_string()).as_array();
  const bool named = keys.size() == children_of(tree).size() &&
                     std::ranges::none_of(keys, &json::value::is_structured);
  return named ? keys : json::array();
}

std::string key_text(const json::value& key) {
  return key.is_string() ? text_of(key) : json::serialize(key);
}

FlatName member_of(const FlatName& name, const json::array& keys, size_t i) {
  return keys.empty() ? name.index(i) : name.key(key_text(keys[i]));
}

// Returns an argument's type, and appends the flat names of its leaves to `names`.
json::value read_argument(const json::value& tree, const FlatName& name, Names& names) {
  if (is_leaf(tree)) {
    names.push_back(name.text());
    return "Tensor";
  }
  const json::array keys = keys_of(tree);
  json::array members;
  for (const json::value& child : children_of(tree)) {
    members.push_back(read_argument(child, member_of(name, keys, members.size()), names));
  }
  if (keys.empty()) return json::object{{"tuple", std::move(members)}};
  return json::object{{"dict", json::array{keys[0].is_string() ? "str" : "int", members[0]}}};
}

// Returns the result's template, and appends the flat names of its leaves to `names`.
json::value read_result(const json::value& tree, const FlatName& name, Names& names) {
  if (is_leaf(tree)) {
    names.push_back(name.text());
    return json::object{{"output", names.back()}, {"type", "Tensor"}};
  }
  const json::array keys = keys_of(tree);
  json::array members;
  for (const json::value& child : children_of(tree)) {
    const size_t i = members.size();
    json::value member = read_result(child, member_of(name, keys, i), names);
    members.push_back(keys.empty() ? std::move(member) : json::array{keys[i], std::move(member)});
  }
  const char* kind = !keys.empty() ? "dict" : tree.at("type") == "builtins.list" ? "list" : "tuple";
  return json::object{{kind, std::move(members)}};
}

// A package does not record the names of positional arguments.
std::string input_name(size_t index, size_t count) {
  return count == 1 ? "input" : c10::str("input_", index);
}

json::array read_arguments(const json::value& tree, size_t tensors, Names& names) {
  json::array arguments;
  const auto add = [&](const json::value& child, const std::string& name) {
    arguments.push_back(
        json::object{{"name", name}, {"type", read_argument(child, FlatName(name), names)}});
  };
  const json::array& positional = children_of(children_of(tree).at(0));
  for (size_t i = 0; i < positional.size(); ++i)
    add(positional[i], input_name(i, positional.size()));
  const json::value& keywords = children_of(tree).at(1);
  const json::array keys = keys_of(keywords);
  for (size_t i = 0; i < keys.size(); ++i) add(children_of(keywords)[i], text_of(keys[i]));
  if (names.size() == tensors) return arguments;

  // Some leaves were numbers, which are now constants in the compiled code. The package does not
  // say which, so the method takes only the tensors.
  arguments.clear();
  names.clear();
  for (size_t i = 0; i < tensors; ++i) add(json::object{{"type", nullptr}}, input_name(i, tensors));
  return arguments;
}

ValueSpec named(const std::string& name) {
  ValueSpec spec;
  spec.name = name;
  return spec;
}

std::string to_base64(const at::Tensor& dense) {
  namespace base64 = boost::beast::detail::base64;
  std::string text(base64::encoded_size(dense.nbytes()), '\0');
  base64::encode(text.data(), dense.const_data_ptr(), dense.nbytes());
  return text;
}

}  // namespace

ProgramInfo describe_call(const Wrapper& wrapper, const std::string& arguments,
                          const std::string& result, const NamedValues& state) {
  Names inputs;
  Names outputs;
  json::object interface{{"version", 1}, {"method", "forward"}, {"fixed", json::object()}};
  interface["arguments"] =
      read_arguments(parse_json(arguments).at(1), wrapper.inputs.size(), inputs);
  interface["result"] = read_result(parse_json(result).at(1), FlatName::result(), outputs);

  ProgramInfo info;
  info.weight_bytes = wrapper.weight_bytes;
  info.data_branch = wrapper.reads_values ? "aten::item" : "";
  json::object& bindings = interface["inputs"].emplace_object();
  for (size_t i = 0; i < inputs.size(); ++i) {
    bindings[inputs[i]] = inputs[i];
    ValueSpec& spec = info.inputs.emplace_back(named(inputs[i]));
    spec.dtype = wrapper.inputs[i].dtype;
    spec.shape.emplace();
    for (const Axis& axis : wrapper.inputs[i].axes) {
      spec.shape->push_back(axis.size.symbols().empty() ? Dim{axis.size.evaluate({}), ""}
                                                        : Dim{{}, axis.size.text()});
    }
  }
  std::ranges::transform(outputs, std::back_inserter(info.outputs), named);
  info.metadata = extra_files("forward", {info.inputs, info.outputs}, {});

  json::array slots;
  for (const auto& [name, value] : state) {
    const at::Tensor dense = value.toTensor().cpu().contiguous();
    const std::string port = "state." + name;
    info.inputs.push_back(named(port));
    info.outputs.push_back(named(port));
    info.metadata[port + ".bin"] = to_base64(dense);
    const json::object initial{{"dtype", dtype_name(dense.scalar_type())},
                               {"shape", json::array(dense.sizes().begin(), dense.sizes().end())},
                               {"file", port + ".bin"}};
    slots.push_back(
        json::object{{"name", name}, {"input", port}, {"output", port}, {"initial", initial}});
  }
  interface["state"] = std::move(slots);
  info.metadata[program::kInterfaceKey] = json::serialize(interface);
  return info;
}

}  // namespace jitney::aotinductor
