#include "runtime/backends/onnx/graph.h"

#include <algorithm>
#include <array>

#include "jitney/error.h"
#include "runtime/common/files.h"
#include "runtime/common/text.h"

namespace jitney::onnx {
namespace {

using ElementAndDtype = std::pair<int, at::ScalarType>;
constexpr ElementAndDtype kDtypes[] = {
    {1, at::kFloat},   {2, at::kByte},    {3, at::kChar},     {4, at::kUInt16}, {5, at::kShort},
    {6, at::kInt},     {7, at::kLong},    {9, at::kBool},     {10, at::kHalf},  {11, at::kDouble},
    {12, at::kUInt32}, {13, at::kUInt64}, {16, at::kBFloat16}};

// The bits of each element type, by its number.
constexpr std::array<uint8_t, 29> kElementBits = {0,  32, 8,  8,  16, 16,  32, 64, 64, 8,
                                                  16, 64, 32, 64, 64, 128, 16, 8,  8,  8,
                                                  8,  4,  4,  4,  8,  2,   2,  6,  6};

constexpr int kMaxMessageDepth = 100;  // The limit of protobuf's own parser.

[[noreturn]] void refuse_damaged() {
  fail<LoadError>("the file is damaged; copy or download it again");
}

// Iterates over the fields of one message in protobuf's wire format.
class Message {
 public:
  Message(std::string_view bytes, int depth) : rest_(bytes), depth_(depth) {
    if (depth > kMaxMessageDepth) refuse_damaged();
  }

  // Moves to the next field and returns its number, or zero at the end.
  uint64_t next() {
    if (rest_.empty()) return 0;
    enum WireType : uint8_t { varint = 0, fixed64 = 1, length_delimited = 2, fixed32 = 5 };
    const uint64_t tag = take_varint();
    const uint64_t type = tag % 8;
    const bool known =
        type == varint || type == fixed64 || type == length_delimited || type == fixed32;
    if (tag / 8 == 0 || !known) refuse_damaged();
    is_varint_ = type == varint;
    integer_ = is_varint_ ? take_varint() : 0;
    bytes_ = take(is_varint_ ? 0 : type == fixed64 ? 8 : type == fixed32 ? 4 : take_varint());
    return tag / 8;
  }

  // These read the current field.
  [[nodiscard]] int64_t integer() const { return static_cast<int64_t>(integer_); }
  [[nodiscard]] std::string text() const { return std::string(bytes_); }
  [[nodiscard]] Message message() const { return {bytes_, depth_ + 1}; }
  // A repeated integer field holds one value, or several packed together.
  [[nodiscard]] std::vector<uint64_t> integers() const {
    if (is_varint_) return {integer_};
    std::vector<uint64_t> values;
    for (Message packed(bytes_, depth_); !packed.rest_.empty();) {
      values.push_back(packed.take_varint());
    }
    return values;
  }

 private:
  std::string_view take(uint64_t count) {
    if (count > rest_.size()) refuse_damaged();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t take_varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    refuse_damaged();
  }

  std::string_view rest_, bytes_;
  uint64_t integer_ = 0;
  bool is_varint_ = false;
  int depth_;
};

// Each function below reads the message of onnx.proto that its parameter is named after, and the
// numbers are those of that message's fields.

std::vector<Dim> read_shape(Message tensor_shape) {
  std::vector<Dim> shape;
  while (const uint64_t field = tensor_shape.next()) {
    if (field != 1) continue;
    Dim& dim = shape.emplace_back();
    Message dimension = tensor_shape.message();
    while (const uint64_t part = dimension.next()) {
      if (part == 1 && dimension.integer() >= 0) dim.size = dimension.integer();
      if (part == 2) dim.name = dimension.text();
    }
  }
  return shape;
}

void read_tensor_type(Message type, ValueInfo& value) {
  while (const uint64_t kind = type.next()) {
    if (kind != 1) continue;  // A sequence, a map or an optional.
    Message tensor = type.message();
    while (const uint64_t field = tensor.next()) {
      if (field == 1) value.element = static_cast<int>(tensor.integer());
      if (field == 2) value.shape = read_shape(tensor.message());
    }
  }
}

ValueInfo read_value(Message value_info) {
  ValueInfo value;
  while (const uint64_t field = value_info.next()) {
    if (field == 1) value.name = value_info.text();
    if (field == 2) read_tensor_type(value_info.message(), value);
  }
  return value;
}

void read_initializer(Message tensor, Graph& graph) {
  uint64_t bits = 1;
  while (const uint64_t field = tensor.next()) {
    if (field == 1) {
      for (const uint64_t size : tensor.integers()) bits *= size;
    }
    if (field == 2) {
      const auto element = static_cast<uint64_t>(tensor.integer());
      bits *= element < kElementBits.size() ? kElementBits[element] : 8;
    }
    if (field == 8) graph.initializers.push_back(tensor.text());
  }
  graph.weight_bytes = static_cast<int64_t>(static_cast<uint64_t>(graph.weight_bytes) + bits / 8);
}

Graph read_graph(Message graph);

Node read_node(Message node) {
  Node read;
  while (const uint64_t field = node.next()) {
    if (field == 1) read.inputs.push_back(node.text());
    if (field == 2) read.outputs.push_back(node.text());
    if (field == 3) read.name = node.text();
    if (field == 4) read.op_type = node.text();
    if (field == 7) read.domain = node.text();
    if (field == 8) read.overload = node.text();
    if (field != 5) continue;
    Message attribute = node.message();
    while (const uint64_t part = attribute.next()) {
      if (part == 6 || part == 11) read.subgraphs.push_back(read_graph(attribute.message()));
    }
  }
  return read;
}

Graph read_graph(Message graph) {
  Graph read;
  while (const uint64_t field = graph.next()) {
    if (field == 1) read.nodes.push_back(read_node(graph.message()));
    if (field == 5) read_initializer(graph.message(), read);
    if (field == 11) read.inputs.push_back(read_value(graph.message()));
    if (field == 12) read.outputs.push_back(read_value(graph.message()));
  }
  return read;
}

std::pair<FunctionKey, Graph> read_function(Message function) {
  std::string domain, name, overload;
  Graph body;
  while (const uint64_t field = function.next()) {
    if (field == 1) name = function.text();
    if (field == 4) body.inputs.emplace_back().name = function.text();
    if (field == 5) body.outputs.emplace_back().name = function.text();
    if (field == 7) body.nodes.push_back(read_node(function.message()));
    if (field == 10) domain = function.text();
    if (field == 13) overload = function.text();
  }
  return {FunctionKey(domain, name, overload), std::move(body)};
}

void read_metadata_entry(Message entry, std::map<std::string, std::string>& metadata) {
  std::string key, value;
  while (const uint64_t field = entry.next()) {
    if (field == 1) key = entry.text();
    if (field == 2) value = entry.text();
  }
  metadata[key] = std::move(value);
}

}  // namespace

std::optional<at::ScalarType> dtype_of(int element) {
  const auto* found = std::ranges::find(kDtypes, element, &ElementAndDtype::first);
  return found == std::end(kDtypes) ? std::nullopt : std::optional(found->second);
}

std::optional<int> element_of(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype, &ElementAndDtype::second);
  return found == std::end(kDtypes) ? std::nullopt : std::optional(found->first);
}

ModelFile read_model_file(const std::filesystem::path& path) {
  const std::string bytes = read_file(path, INT32_MAX);  // No protobuf message is larger.
  ModelFile file;
  Message model(bytes, 0);
  while (const uint64_t field = model.next()) {
    if (field == 7) file.graph = read_graph(model.message());
    if (field == 14) read_metadata_entry(model.message(), file.metadata);
    if (field == 25) file.functions.insert(read_function(model.message()));
  }
  return file;
}

}  // namespace jitney::onnx
