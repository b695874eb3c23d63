#include "protocol/encode.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "jitney/error.h"
#include "json.h"
#include "protocol/datatypes.h"
#include "text.h"
#include "values.h"

namespace jitney::protocol {
namespace {

json::array describe_specs(const std::vector<ValueSpec>& specs) {
  json::array all;
  for (const ValueSpec& spec : specs) {
    std::optional<std::string_view> datatype = spec.dtype ? datatype_of(*spec.dtype) : std::nullopt;
    if (spec.is_text()) datatype = kText;
    json::array shape;
    for (const Dim& dim : spec.shape.value_or(std::vector<Dim>(1))) {
      shape.emplace_back(dim.size.value_or(-1));
    }
    all.push_back(json::object{{"name", spec.name},
                               {"datatype", std::string(datatype.value_or("UNKNOWN"))},
                               {"shape", std::move(shape)}});
  }
  return all;
}

template <class T>
void append_element(T value, std::string& out) {
  if constexpr (std::is_same_v<T, bool>) {
    out += value ? "true" : "false";
  } else if constexpr (!std::is_arithmetic_v<T>) {
    append_element(static_cast<float>(value), out);
  } else {
    if constexpr (std::is_floating_point_v<T>) {
      // JSON has no such numbers. These are the strings that protobuf uses and NumPy reads.
      if (!std::isfinite(value)) {
        out += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
        return;
      }
    }
    char digits[32];  // The shortest that reads back as the same value.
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

void append_text(const NamedValue& output, at::ArrayRef<c10::IValue> texts, std::string& out,
                 std::string* binary) {
  const int64_t count = std::ssize(texts);
  append_head(kText, output.value.isList() ? at::IntArrayRef(count) : at::IntArrayRef(), out);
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

}  // namespace

Response error_response(int status, const std::string& message) {
  return {.status = status, .body = R"({"error":)" + quote(message) + "}"};
}

Response encode_server_metadata() {
  return {.body = R"({"name":"jitney","version":")" JITNEY_VERSION
                  R"(","extensions":["binary_tensor_data"]})"};
}

Response encode_model_metadata(const std::string& model, const Signature& signature) {
  json::object metadata{{"name", model}, {"platform", "pytorch_libtorch"}};
  metadata["versions"].emplace_array().emplace_back(std::string(kModelVersion));
  metadata["inputs"] = describe_specs(signature.inputs);
  metadata["outputs"] = describe_specs(signature.outputs);
  return {.body = json::serialize(metadata)};
}

Response encode_inference(const std::string& model, const ReplyFormat& format,
                          const NamedValues& outputs) {
  std::vector<WantedOutput> wanted = format.outputs;
  if (wanted.empty()) {
    for (const NamedValue& output : outputs) wanted.push_back({output.name, format.binary});
  }

  Response response;
  std::string& out = response.body;
  std::string binary;
  out.append(R"({"model_name":)").append(quote(model));
  out.append(R"(,"model_version":")").append(kModelVersion).append("\"");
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
    if (const c10::IValue array = to_array(output->value); array.isTensor()) {
      append_tensor(*output, array.toTensor(), out, sink);
    } else {
      append_text(*output, array.toListRef(), out, sink);
    }
    if (sink != nullptr) {
      out += c10::str(R"(,"parameters":{"binary_data_size":)", binary.size() - before, "}");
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
