#include "runtime/backends/aotinductor/wrapper.h"

#include <algorithm>
#include <charconv>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney::aotinductor {
namespace {

using Text = std::string_view;

[[noreturn]] void refuse(Text what) {
  fail<LoadError>("jitney cannot tell ", what, " from the package's source, and the compiled code ",
                  "does not check it; compile it again with torch 2.13, or use the torch.export ",
                  "program itself");
}

// What follows the first `begin`, up to the next `end`.
std::optional<Text> between(Text text, Text begin, Text end) {
  const size_t at = text.find(begin);
  if (at == Text::npos) return std::nullopt;
  text.remove_prefix(at + begin.size());
  return text.substr(0, text.find(end));
}

std::vector<Text> split(Text text, char separator) {
  std::vector<Text> parts;
  while (text.find_first_not_of(' ') != Text::npos) {  // One size is written "{5L, }".
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), parts.back().size() + 1));
  }
  return parts;
}

std::optional<int64_t> integer_of(std::optional<Text> text) {
  int64_t value = 0;
  if (!text || std::from_chars(text->begin(), text->end(), value).ec != std::errc()) {
    return std::nullopt;
  }
  return value;
}

Polynomial polynomial_of(Text text) {
  auto parsed = Polynomial::parse(text);
  if (!parsed) refuse(c10::str("the size ", text));
  return *parsed;
}

// From the function check_input_N, which has each bound but names no free size.
std::vector<Axis> checked_axes(Text check, const std::string& name) {
  std::vector<Axis> axes;
  const auto fixed = [&](const char* what, size_t axis) {
    return between(
        between(check, c10::str("unmatched ", what, " value at ", axis, ","), ";").value_or(""),
        "expected: ", ",");
  };
  for (size_t axis = 0;; ++axis) {
    const std::string size = c10::str(name, "_size[", axis, "]");
    if (check.find(size) == Text::npos && !fixed("stride", axis)) return axes;
    const std::string symbol = c10::str(name, "_", axis);
    Axis& read = axes.emplace_back(Axis{polynomial_of(fixed("dim", axis).value_or(symbol)), {}});
    if (const auto stride = fixed("stride", axis)) read.stride = polynomial_of(*stride);
    // torch.export reasons as if every size were at least 2, and then takes 1 as well.
    const int64_t least = integer_of(between(check, size + " < ", ")")).value_or(1);
    read.least = least > 2 ? least : 1;
    read.most = integer_of(between(check, size + " > ", ")")).value_or(INT64_MAX);
  }
}

Input read_input(Text source, size_t index, const std::string& name) {
  const auto check = between(source, c10::str("static void check_input_", index, "("), "\n}");
  const auto dtype = between(check.value_or(""), "_expected_dtype = aoti_torch_dtype_", "(");
  const auto known = c10::getStringToDtypeMap().find(std::string(dtype.value_or("")));
  if (known == c10::getStringToDtypeMap().end()) refuse(c10::str("the dtype of input ", index));
  Input input{known->second, checked_axes(*check, name)};

  // An input that the graph reads has its sizes and strides spelled out, with their symbols.
  const auto layout = between(source, "assert_size_stride(" + name + ", {", "}, \"");
  if (!layout) return input;
  const std::vector<Text> sizes = split(layout->substr(0, layout->find('}')), ',');
  const std::vector<Text> strides = split(layout->substr(layout->rfind('{') + 1), ',');
  if (sizes.size() != strides.size()) refuse(c10::str("the layout of input ", index));
  input.axes.resize(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    input.axes[axis].size = polynomial_of(sizes[axis]);
    input.axes[axis].stride = polynomial_of(strides[axis]);
  }
  return input;
}

// torch 2.11 spells no layout out. There, a free size that the code does not read is one that it
// takes for another's, and only their bounds can show whose.
void tie_sizes(Text body, const std::vector<std::string>& names, std::vector<Input>& inputs) {
  std::vector<const Axis*> read;
  std::vector<Axis*> tied;
  for (size_t i = 0; i < names.size(); ++i) {
    const auto has = [&](const std::string& text) { return body.find(text) != Text::npos; };
    const std::string& name = names[i];
    const bool assumed = !has("assert_size_stride(" + name + ",") &&
                         (has(name + ".data_ptr") || has(name + ",") || has(name + ")"));
    std::vector<Axis>& axes = inputs[i].axes;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      // In row-major order, the strides that are not known come first.
      if (assumed && axis > 0 && axes[axis - 1].stride && !axes[axis].stride) {
        refuse(c10::str("the layout of input ", i));
      }
      if (axes[axis].size.symbols().empty()) continue;
      if (has(c10::str("= ", name, "_size[", axis, "];"))) {
        read.push_back(&axes[axis]);
      } else if (assumed) {
        tied.push_back(&axes[axis]);
      }
    }
  }
  for (Axis* axis : tied) {
    const auto alike = [&](const Axis* a) {
      return a->least == axis->least && a->most == axis->most;
    };
    if (std::ranges::count_if(read, alike) != 1) refuse("which sizes must be equal");
    axis->size = (*std::ranges::find_if(read, alike))->size;
  }
}

// Errs towards finding a write. Fused kernels take pointers, which are const unless they write,
// and torch's own kernels write only to their first argument.
bool may_write(Text body, const std::string& name) {
  return std::ranges::any_of(split(body, '\n'), [&](Text line) {
    for (size_t at = 0; (at = line.find(name, at)) != Text::npos; at += name.size()) {
      Text before = line.substr(0, at);
      const Text after = line.substr(at + name.size());
      if (after.empty() || Text(".,);").find(after[0]) == Text::npos) continue;
      if (before.ends_with("*)(")) {
        before.remove_suffix(3);
        if (!before.substr(before.rfind('(')).starts_with("(const ")) return true;
        continue;
      }
      for (const Text wrapper :
           {"reinterpret_tensor_wrapper(", "wrap_with_raii_handle_if_needed("}) {
        if (before.ends_with(wrapper)) before.remove_suffix(wrapper.size());
      }
      if (before.ends_with("_(") || before.ends_with("_out(") || before.ends_with("= "))
        return true;
    }
    return false;
  });
}

}  // namespace

std::optional<Polynomial> Polynomial::parse(Text text) {
  Polynomial result;
  std::ranges::copy_if(text, std::back_inserter(result.text_), [](char c) { return c != ' '; });
  for (const Text term : split(result.text_, '+')) {
    Term& parsed = result.terms_.emplace_back();
    for (Text factor : split(term, '*')) {
      if (factor.starts_with('(') && factor.ends_with(')')) {
        factor = factor.substr(1, factor.size() - 2);
      }
      const auto plain = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '-'; };
      if (factor.empty() || !std::ranges::all_of(factor, plain)) return std::nullopt;
      if (const auto number = integer_of(factor)) {
        parsed.factor *= *number;
      } else {
        parsed.symbols.emplace_back(factor);
      }
    }
  }
  std::erase(result.text_, 'L');
  return result;
}

std::vector<std::string> Polynomial::symbols() const {
  std::vector<std::string> all;
  for (const Term& term : terms_) all.insert(all.end(), term.symbols.begin(), term.symbols.end());
  return all;
}

int64_t Polynomial::evaluate(const Symbols& symbols) const {
  int64_t sum = 0;
  for (const Term& term : terms_) {
    int64_t product = term.factor;
    for (const std::string& symbol : term.symbols) product *= symbols.at(symbol);
    sum += product;
  }
  return sum;
}

Wrapper read_wrapper(Text source) {
  const auto body = between(source, "AOTInductorModel::run_impl(", "// AOTInductorModel::run_impl");
  if (!body) refuse("what it takes");
  Wrapper wrapper;
  wrapper.reads_values = body->find("aoti_torch_item_") != Text::npos;
  const auto field = [&](const char* table, size_t index, const char* name) {
    return between(source, c10::str(table, "_info_[", index, "].", name, " = "), ";");
  };
  const auto unquoted = [](Text text) { return std::string(text.substr(1, text.size() - 2)); };
  std::vector<std::string> names;
  for (size_t i = 0; const auto name = field("inputs", i, "name"); ++i) {
    wrapper.inputs.push_back(read_input(source, i, names.emplace_back(unquoted(*name))));
  }
  tie_sizes(*body, names, wrapper.inputs);
  while (field("outputs", wrapper.outputs, "name")) ++wrapper.outputs;
  for (size_t i = 0; const auto name = field("constants", i, "name"); ++i) {
    wrapper.weight_bytes += integer_of(field("constants", i, "data_size")).value_or(0);
    const bool parameter = field("constants", i, "type").value_or("").ends_with("Parameter)");
    if (!parameter && may_write(*body, unquoted(*name))) {
      wrapper.written.push_back(unquoted(field("constants", i, "original_fqn").value_or(*name)));
    }
  }
  return wrapper;
}

}  // namespace jitney::aotinductor
