#include "runtime/serving/protocol/decode.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <set>

#include "jitney/error.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/datatypes.h"

namespace jitney::protocol {
namespace {

constexpr size_t kMaxRank = 16;
constexpr size_t kMaxIdentifier = 256;

// Reads the fields of one JSON object. Error messages call the object `subject`.
class Fields {
 public:
  Fields(const json::value& value, std::string subject)
      : object_(value.if_object()), subject_(std::move(subject)) {
    if (object_ == nullptr) refuse("must be a JSON object");
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail<InputError>(subject_, " ", parts...);
  }

  // Null if absent. JSON's null counts as absent.
  [[nodiscard]] const json::value* find(const char* key, json::kind kind) const {
    const json::value* value = object_->if_contains(key);
    if (value == nullptr || value->is_null()) return nullptr;
    if (value->kind() != kind) refuse("has a '", key, "' that is not ", kind_name(kind));
    return value;
  }

  [[nodiscard]] const json::value& get(const char* key, json::kind kind) const {
    const json::value* value = find(key, kind);
    if (value == nullptr) refuse("needs '", key, "', ", kind_name(kind));
    return *value;
  }

  [[nodiscard]] std::string text(const char* key) const {
    return std::string(get(key, json::kind::string).get_string());
  }

  [[nodiscard]] bool flag(const char* key, bool fallback) const {
    const json::value* value = find(key, json::kind::bool_);
    return value == nullptr ? fallback : value->get_bool();
  }

  [[nodiscard]] std::optional<int64_t> count(const char* key) const {
    const json::value* value = object_->if_contains(key);
    if (value == nullptr || value->is_null()) return std::nullopt;
    if (value->is_uint64()) return INT64_MAX;
    if (!value->is_int64() || value->get_int64() < 0) {
      refuse("has a '", key, "' that is not an integer from 0 up");
    }
    return value->get_int64();
  }

  // Zero and the empty string mean none.
  [[nodiscard]] std::optional<std::string> identifier(const char* key) const {
    const json::value* value = object_->if_contains(key);
    if (value != nullptr && value->is_string()) {
      if (value->get_string().size() > kMaxIdentifier) {
        refuse("has a '", key, "' of more than ", kMaxIdentifier, " bytes");
      }
      return *value == "" ? std::nullopt : std::optional(text(key));
    }
    return count(key).value_or(0) == 0 ? std::nullopt : std::optional(json::serialize(*value));
  }

  [[nodiscard]] Fields parameters() const {
    static const json::value none = json::object();
    const json::value* found = find("parameters", json::kind::object);
    if (found != nullptr && found->get_object().contains("shared_memory_region")) {
      refuse(
          "has the parameter 'shared_memory_region', which this server does not support; "
          "send the data itself");
    }
    return {found == nullptr ? none : *found, subject_};
  }

 private:
  static const char* kind_name(json::kind kind) {
    if (kind == json::kind::string) return "a string";
    if (kind == json::kind::array) return "an array";
    if (kind == json::kind::object) return "an object";
    return kind == json::kind::bool_ ? "true or false" : "an integer";
  }

  const json::object* object_;
  std::string subject_;
};

// Calls `visit` on the elements of flat or nested data, in order.
template <class F>
void for_each_element(const json::array& data, const F& visit) {
  for (const json::value& item : data) {
    if (item.is_array()) {
      for_each_element(item.get_array(), visit);
    } else {
      visit(item);
    }
  }
}

// Whether `data` is nested exactly as `shape` says, until a level that is flat.
bool fills(const json::array& data, at::IntArrayRef shape) {
  if (std::ranges::none_of(data, &json::value::is_array)) {
    return static_cast<int64_t>(data.size()) == c10::multiply_integers(shape);
  }
  return shape.size() > 1 && static_cast<int64_t>(data.size()) == shape[0] &&
         std::ranges::all_of(data, [&](const json::value& row) {
           return row.is_array() && fills(row.get_array(), shape.slice(1));
         });
}

template <class T>
std::optional<T> element_of(const json::value& value) {
  boost::system::error_code inexact;
  if constexpr (std::is_same_v<T, bool>) {
    if (value.is_bool()) return value.get_bool();
    return value == 0 || value == 1 ? std::optional(value == 1) : std::nullopt;
  } else if constexpr (std::is_integral_v<T>) {
    const T number = value.to_number<T>(inexact);
    return inexact ? std::nullopt : std::optional(number);
  } else {
    double number = value.to_number<double>(inexact);
    if (inexact) {
      if (value != "NaN" && value != "Infinity" && value != "-Infinity") return std::nullopt;
      number = std::strtod(value.get_string().c_str(), nullptr);
    }
    const auto rounded = static_cast<T>(number);
    const bool overflows = std::isfinite(number) && !std::isfinite(static_cast<double>(rounded));
    return overflows ? std::nullopt : std::optional(rounded);
  }
}

class InputReader {
 public:
  InputReader(const json::value& value, const std::string& name)
      : fields_(value, "input '" + name + "'"), datatype_(fields_.text("datatype")) {
    const json::array& sizes = fields_.get("shape", json::kind::array).get_array();
    if (sizes.size() > kMaxRank) fields_.refuse("has more than ", kMaxRank, " dimensions");
    double volume = 1;  // The product of the nonzero sizes, from which torch computes strides.
    for (const json::value& size : sizes) {
      const int64_t length = element_of<int64_t>(size).value_or(-1);
      if (length < 0) {
        fields_.refuse("has the shape ", json::serialize(sizes).substr(0, 100),
                       "; give its actual sizes, as integers from 0 up");
      }
      shape_.push_back(length);
      volume *= static_cast<double>(std::max<int64_t>(length, 1));
    }
    if (volume > 0x1p40) fields_.refuse("has the shape ", shape(), ", which is too large");
    count_ = c10::multiply_integers(shape_);
    dtype_ = dtype_of(datatype_);
    if (!dtype_ && datatype_ != kText) {
#define JITNEY_NAME(name, scalar, type) name ", "
      fields_.refuse("has the datatype '", datatype_.substr(0, 40), "'; use one of ",
                     JITNEY_DATATYPES(JITNEY_NAME), kText);
#undef JITNEY_NAME
    }
  }

  // The memory that the input will take. A string's characters are counted with the body, not here.
  [[nodiscard]] size_t bytes() const {
    return count_ * (dtype_ ? c10::elementSize(*dtype_) : sizeof(c10::ivalue::ConstantString));
  }

  // Reads the input's data, from the JSON or from the front of `binary`, which it advances.
  c10::IValue read(std::string_view& binary) const {
    const json::value* size = fields_.parameters().find("binary_data_size", json::kind::int64);
    if (size == nullptr) return from_json(fields_.get("data", json::kind::array).get_array());
    if (fields_.find("data", json::kind::array) != nullptr) {
      fields_.refuse("has both 'data' and 'binary_data_size'; send one of them");
    }
    const auto count = static_cast<size_t>(size->get_int64());
    if (count > binary.size()) {
      fields_.refuse("has a binary_data_size of ", size->get_int64(), ", but ", binary.size(),
                     " bytes are left after the JSON; check ", kJsonLengthHeader);
    }
    const std::string_view bytes = binary.substr(0, count);
    binary.remove_prefix(count);
    return dtype_ ? tensor_from_bytes(*dtype_, bytes) : text_from_bytes(bytes);
  }

 private:
  [[nodiscard]] at::IntArrayRef shape() const { return shape_; }

  [[nodiscard]] c10::IValue from_json(const json::array& data) const {
    if (!fills(data, shape_)) {
      int64_t given = 0;
      for_each_element(data, [&](const json::value&) { ++given; });
      fields_.refuse("has the shape ", shape(), ", which needs ", count_,
                     " values, flat or nested in that shape; its data has ", given,
                     given == count_ ? ", nested otherwise" : "");
    }
    const auto refuse_value = [&](const json::value& value) {
      fields_.refuse("has the value ", json::serialize(value).substr(0, 40), ", which ", datatype_,
                     " cannot hold");
    };
    if (!dtype_) {
      c10::List<std::string> texts;
      for_each_element(data, [&](const json::value& value) {
        if (!value.is_string()) refuse_value(value);
        texts.push_back(std::string(value.get_string()));
      });
      return texts;
    }
    at::Tensor tensor = at::detail::empty_cpu(shape_, *dtype_);
    with_type(*dtype_, [&]<class T>(std::type_identity<T>) {
      T* out = tensor.mutable_data_ptr<T>();
      for_each_element(data, [&](const json::value& value) {
        const std::optional<T> element = element_of<T>(value);
        if (!element) return refuse_value(value);
        *out++ = *element;
      });
    });
    return tensor;
  }

  [[nodiscard]] c10::IValue tensor_from_bytes(at::ScalarType dtype, std::string_view bytes) const {
    const size_t needed = count_ * c10::elementSize(dtype);
    if (bytes.size() != needed) {
      fields_.refuse("has the shape ", shape(), ", which needs ", needed, " bytes of ", datatype_,
                     "; its binary_data_size is ", bytes.size());
    }
    if (dtype == at::kBool && std::ranges::any_of(bytes, [](char c) { return (c & ~1) != 0; })) {
      fields_.refuse("has a byte other than 0 and 1, which BOOL cannot hold");
    }
    at::Tensor tensor = at::detail::empty_cpu(shape_, dtype);
    if (needed > 0) std::memcpy(tensor.mutable_data_ptr(), bytes.data(), needed);
    return tensor;
  }

  [[nodiscard]] c10::IValue text_from_bytes(std::string_view bytes) const {
    c10::List<std::string> texts;
    uint32_t length = 0;
    while (bytes.size() >= sizeof length) {
      std::memcpy(&length, bytes.data(), sizeof length);
      if (length > bytes.size() - sizeof length) break;
      texts.push_back(std::string(bytes.substr(sizeof length, length)));
      bytes.remove_prefix(sizeof length + length);
    }
    if (!bytes.empty() || static_cast<int64_t>(texts.size()) != count_) {
      fields_.refuse("has the shape ", shape(), ", which needs ", count_,
                     " strings, each a 4-byte length and then its bytes; its data does not match");
    }
    return texts;
  }

  Fields fields_;
  std::string datatype_;
  std::optional<at::ScalarType> dtype_;  // None for text.
  at::DimVector shape_;
  int64_t count_ = 0;
};

// A body with no JSON is the raw data of the model's only input. Returns the JSON that would
// describe it.
json::value describe_raw_body(size_t bytes, const Signature& signature) {
  const ValueSpec* spec = signature.inputs.size() == 1 ? &signature.inputs.front() : nullptr;
  const auto datatype =
      spec != nullptr && spec->dtype && spec->shape ? datatype_of(*spec->dtype) : std::nullopt;
  if (!datatype) {
    fail<InputError>(kJsonLengthHeader,
                     " is 0, which needs a model with one input of a known dtype and shape");
  }
  json::array shape;
  size_t each = c10::elementSize(*spec->dtype);
  for (const Dim& dim : *spec->shape) each *= shape.emplace_back(dim.size.value_or(1)).get_int64();
  // The last free dimension takes what is left.
  for (size_t axis = shape.size(); axis-- > 0 && each > 0;) {
    if ((*spec->shape)[axis].size) continue;
    shape[axis] = bytes / each;
    break;
  }
  json::object input{
      {"name", spec->name}, {"datatype", std::string(*datatype)}, {"shape", std::move(shape)}};
  input["parameters"].emplace_object()["binary_data_size"] = static_cast<int64_t>(bytes);
  json::object root;
  root["inputs"].emplace_array().push_back(std::move(input));
  root["parameters"].emplace_object()["binary_data_output"] = true;
  return root;
}

CallOptions read_call(const Fields& parameters) {
  CallOptions call;
  if (const int64_t timeout = parameters.count("timeout").value_or(0))
    call.timeout = std::chrono::microseconds(timeout);
  if (const int64_t priority = parameters.count("priority").value_or(0)) call.priority = priority;
  call.sequence = parameters.identifier("sequence_id");
  call.sequence_start = parameters.flag("sequence_start", false);
  call.sequence_end = parameters.flag("sequence_end", false);
  if (!call.sequence && (call.sequence_start || call.sequence_end)) {
    parameters.refuse("starts or ends a sequence, and has no 'sequence_id'");
  }
  return call;
}

ReplyFormat read_format(const Fields& request) {
  ReplyFormat format;
  if (request.find("id", json::kind::string) != nullptr) format.id = request.text("id");
  format.binary = request.parameters().flag("binary_data_output", false);
  if (const json::value* outputs = request.find("outputs", json::kind::array)) {
    std::set<std::string> seen;
    for (const json::value& output : outputs->get_array()) {
      const std::string name = Fields(output, "each output").text("name");
      const Fields fields(output, "output '" + name + "'");
      if (!seen.insert(name).second) fields.refuse("is asked for twice");
      const Fields parameters = fields.parameters();
      format.outputs.push_back({name, parameters.flag("binary_data", format.binary),
                                parameters.count("classification").value_or(0)});
    }
  }
  return format;
}

}  // namespace

std::optional<size_t> read_json_length(std::optional<std::string_view> header) {
  if (!header) return std::nullopt;
  size_t length = 0;
  const auto [end, error] = std::from_chars(header->begin(), header->end(), length);
  if (error != std::errc() || end != header->end()) {
    fail<InputError>(kJsonLengthHeader, " is '", header->substr(0, 40),
                     "'; it must count the JSON bytes at the start of the body");
  }
  return length;
}

Decoded decode_inference(std::string_view body, std::optional<size_t> json_length,
                         const Signature& signature, const ServerOptions& limits) {
  const size_t length = json_length.value_or(body.size());
  if (length > body.size()) {
    fail<InputError>(kJsonLengthHeader, " is ", length,
                     "; it must count the JSON bytes at the start of the body, from 1 to ",
                     body.size());
  }
  const std::string_view text = body.substr(0, length);
  unsigned char first_block[32768];
  json::monotonic_resource memory(first_block);
  json::value root(&memory);
  try {
    // Only FP64 data needs precise parsing, and a backslash may be that name spelled with escapes.
    const bool doubles =
        text.find("FP64") != std::string_view::npos || text.find('\\') != std::string_view::npos;
    root = json_length == 0 ? describe_raw_body(body.size(), signature)
                            : parse_json(text, &memory, {limits.max_json_depth, doubles});
  } catch (const std::invalid_argument& error) {
    const bool may_be_file = !json_length && !text.starts_with('{');
    fail<InputError>("the request is not valid JSON (", error.what(), ")",
                     may_be_file ? ", nor an image in a format that this server reads" : "",
                     R"(; send {"inputs": [{"name": ..., "datatype": ..., "shape": [...], )",
                     R"("data": [...]}]})");
  }

  const Fields fields(root, "the request");
  Decoded decoded{.inputs = {},
                  .bytes = 0,
                  .format = read_format(fields),
                  .call = read_call(fields.parameters())};
  std::string_view binary = body.substr(length);
  for (const json::value& input : fields.get("inputs", json::kind::array).get_array()) {
    std::string name = Fields(input, "each input").text("name");
    const InputReader reader(input, name);
    decoded.bytes += reader.bytes();
    if (decoded.bytes > limits.max_tensor_bytes) {
      throw HttpError(
          413, c10::str("input '", name, "' takes the tensors over the limit of ",
                        limits.max_tensor_bytes, " bytes; send less, or raise --max-tensor-mb"));
    }
    decoded.inputs.push_back({std::move(name), reader.read(binary)});
  }
  if (!binary.empty()) {
    fields.refuse("has ", binary.size(),
                  " bytes after its last input; check each binary_data_size");
  }
  decoded.bytes = std::max(decoded.bytes, body.size());
  return decoded;
}

}  // namespace jitney::protocol
