#include "runtime/serving/protocol/encode.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <span>

#include "jitney/error.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/serving/protocol/datatypes.h"

namespace jitney::protocol {
namespace {

template <class T>
void append_element(T value, std::string& out) {
  if constexpr (std::is_same_v<T, bool>) {
    out += value ? "true" : "false";
  } else if constexpr (!std::is_arithmetic_v<T>) {
    append_element(static_cast<float>(value), out);
  } else {
    if constexpr (std::is_floating_point_v<T>) {
      // JSON has no NaN or infinity. These are the strings that protobuf uses and NumPy reads.
      if (!std::isfinite(value)) {
        out += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
        return;
      }
    }
    char digits[32];  // to_chars writes the shortest text that reads back as the same value.
    out.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
  }
}

// Appends ["a","b"], where append_item(i) appends one item.
template <class F>
void append_array(int64_t count, std::string& out, const F& append_item) {
  out += '[';
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0) out += ',';
    append_item(i);
  }
  out += ']';
}

void append_head(std::string_view datatype, at::IntArrayRef shape, std::string& out) {
  out.append(R"(,"datatype":")").append(datatype).append(R"(","shape":)");
  append_array(std::ssize(shape), out, [&](int64_t i) { append_element(shape[i], out); });
}

// `binary` is null where the data goes into the JSON.
void append_tensor(const NamedValue& output, const at::Tensor& tensor, std::string& out,
                   std::string* binary) {
  const auto datatype = datatype_of(tensor.scalar_type());
  if (!datatype || tensor.layout() != at::kStrided) {
    fail<Error>("output '", output.name, "' is ", describe(tensor),
                ", which the protocol cannot carry; return a dense tensor of real numbers");
  }
  append_head(*datatype, tensor.sizes(), out);
  const at::Tensor dense = tensor.cpu().resolve_neg().contiguous();
  if (binary != nullptr) {
    binary->append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    return;
  }
  out += R"(,"data":)";
  with_type(dense.scalar_type(), [&]<class T>(std::type_identity<T>) {
    const T* data = dense.const_data_ptr<T>();
    append_array(dense.numel(), out, [&](int64_t i) { append_element(data[i], out); });
  });
}

void append_text(const NamedValue& output, at::ArrayRef<c10::IValue> texts, at::IntArrayRef shape,
                 std::string& out, std::string* binary) {
  const int64_t count = std::ssize(texts);
  append_head(kText, shape, out);
  if (binary != nullptr) {
    for (const c10::IValue& text : texts) {
      const auto length = static_cast<uint32_t>(text.toStringRef().size());
      binary->append(reinterpret_cast<const char*>(&length), sizeof length);
      binary->append(text.toStringRef());
    }
    return;
  }
  out += R"(,"data":)";
  append_array(count, out, [&](int64_t i) {
    if (!is_utf8(texts[i].toStringRef())) {
      fail<InputError>("output '", output.name, "' is not UTF-8; ask for it as binary data");
    }
    out += quote(texts[i].toStringRef());
  });
}

// Appends each row's top classes, best first, as "score:index" or "score:index:label".
void append_classes(const NamedValue& output, const c10::IValue& array, int64_t classes,
                    const Signature& signature, std::string& out, std::string* binary) {
  if (!array.isTensor() || array.toTensor().dim() == 0 || array.toTensor().is_complex()) {
    fail<InputError>("output '", output.name, "' is ", describe(output.value),
                     ", which has no classes; leave 'classification' out");
  }
  const at::Tensor& scores = array.toTensor();
  const at::Tensor rows = (scores.dim() == 1 ? scores.unsqueeze(0) : scores.flatten(1))
                              .to(at::kCPU, at::kDouble)
                              .contiguous();
  const auto spec = std::ranges::find(signature.outputs, output.name, &ValueSpec::name);
  const int64_t width = rows.size(1);
  const int64_t count = std::min(classes, width);
  std::vector<c10::IValue> texts;
  std::vector<int64_t> order(width);
  for (int64_t row = 0; row < rows.size(0); ++row) {
    const double* values = rows.const_data_ptr<double>() + row * width;
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + count, {}, [&](int64_t i) {
      return std::pair(std::isnan(values[i]) ? INFINITY : -values[i], i);
    });
    for (const int64_t index : std::span(order).first(count)) {
      std::string text = std::to_string(values[index]) + ":" + std::to_string(index);
      if (spec != signature.outputs.end() && index < std::ssize(spec->labels)) {
        text.append(":").append(spec->labels[index]);
      }
      texts.emplace_back(std::move(text));
    }
  }
  const int64_t shape[] = {rows.size(0), count};
  append_text(output, texts, at::IntArrayRef(shape).slice(scores.dim() == 1 ? 1 : 0), out, binary);
}

}  // namespace

Response encode_inference(std::string_view head, const ReplyFormat& format,
                          const Signature& signature, const NamedValues& outputs) {
  std::vector<WantedOutput> wanted = format.outputs;
  if (wanted.empty()) {
    for (const NamedValue& output : outputs) wanted.push_back({output.name, format.binary});
  }

  Response response;
  std::string& out = response.body;
  std::string binary;
  out.reserve(512);
  out = head;
  if (format.id) out.append(R"(,"id":)").append(quote(*format.id));
  out += R"(,"outputs":)";
  append_array(std::ssize(wanted), out, [&](int64_t i) {
    const auto output = format.outputs.empty()
                            ? outputs.begin() + i
                            : std::ranges::find(outputs, wanted[i].name, &NamedValue::name);
    if (output == outputs.end()) {
      fail<InputError>("there is no output '", wanted[i].name,
                       "'; the outputs are: ", join_names(outputs));
    }
    out.append(R"({"name":)").append(quote(output->name));
    const size_t before = binary.size();
    std::string* sink = wanted[i].binary ? &binary : nullptr;
    const c10::IValue array = to_array(output->value);
    if (wanted[i].classes > 0) {
      append_classes(*output, array, wanted[i].classes, signature, out, sink);
    } else if (array.isTensor()) {
      append_tensor(*output, array.toTensor(), out, sink);
    } else {
      const int64_t count = std::ssize(array.toListRef());
      append_text(*output, array.toListRef(),
                  output->value.isList() ? at::IntArrayRef(count) : at::IntArrayRef(), out, sink);
    }
    if (sink != nullptr) {
      out.append(R"(,"parameters":{"binary_data_size":)")
          .append(std::to_string(binary.size() - before)) += '}';
    }
    out += '}';
  });
  out += '}';
  if (std::ranges::any_of(wanted, &WantedOutput::binary)) {
    response.json_length = out.size();
    out += binary;
  }
  return response;
}

}  // namespace jitney::protocol
