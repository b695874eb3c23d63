// The numbers are those of the fields in the protocol's grpc_service.proto.
#include "runtime/serving/protocol/grpc_messages.h"

#include <cstring>

#include "runtime/common/protobuf.h"
#include "runtime/serving/protocol/request_reader.h"

namespace jitney::protocol {
namespace {

using protobuf::Message;

// A ModelInferRequest in the form of its JSON, with the tensors' data left in the message.
class GrpcRequest {
 public:
  GrpcRequest(std::string_view message, bool reads_tensors) {
    json::object& request = root.emplace_object();
    json::array inputs(root.storage()), outputs(root.storage());
    Message fields(message);
    while (const uint64_t field = next(fields)) {
      if (field == 1) model = fields.bytes();
      if (field == 2) version = fields.bytes();
      if (field == 3) request["id"] = text(fields);
      if (field == 4) read_parameter(fields.message(), request);
      if (!reads_tensors) continue;
      if (field == 5) read_input(fields.message(), inputs.emplace_back(nullptr).emplace_object());
      if (field == 6) read_output(fields.message(), outputs.emplace_back(nullptr).emplace_object());
      if (field == 7) raw.push_back(fields.bytes());
    }
    request["inputs"] = std::move(inputs);
    request["outputs"] = std::move(outputs);
  }

 private:
  unsigned char first_block_[2048];
  json::monotonic_resource storage_{first_block_};
  RequestSize size_;

 public:
  json::value root = json::value(&storage_);
  std::string_view model, version;
  std::vector<std::string_view> raw;
  std::vector<std::vector<Message>> contents;  // For each input.

 private:
  uint64_t next(Message& fields) {
    size_.add(1, 0);
    return fields.next();
  }

  json::string_view text(const Message& field) {
    size_.add(0, field.bytes().size());
    return field.bytes();
  }

  // An entry of a map from names to InferParameter.
  void read_parameter(Message entry, json::object& owner) {
    json::string_view name;
    json::value value;
    while (const uint64_t field = next(entry)) {
      if (field == 1) name = text(entry);
      if (field != 2) continue;
      Message choice = entry.message();
      while (const uint64_t kind = next(choice)) {
        if (kind == 1) value = choice.integer() != 0;
        if (kind == 2) value = choice.integer();
        if (kind == 3) value = text(choice);
        if (kind == 4 && choice.bytes().size() == sizeof(double)) {
          std::memcpy(&value.emplace_double(), choice.bytes().data(), sizeof(double));
        }
        if (kind == 5 && choice.integer() >= 0) value = choice.integer();
        if (kind == 5 && choice.integer() < 0) value = static_cast<uint64_t>(choice.integer());
      }
    }
    json::value& parameters = owner["parameters"];
    (parameters.is_object() ? parameters.get_object() : parameters.emplace_object())[name] =
        std::move(value);
  }

  void read_input(Message tensor, json::object& input) {
    json::array shape(root.storage());
    contents.emplace_back();
    while (const uint64_t field = next(tensor)) {
      if (field == 1) input["name"] = text(tensor);
      if (field == 2) input["datatype"] = text(tensor);
      if (field == 4) read_parameter(tensor.message(), input);
      if (field == 5) contents.back().push_back(tensor.message());
      if (field != 3) continue;
      tensor.for_each_integer([&](uint64_t size) {
        size_.add(1, 0);
        shape.emplace_back(static_cast<int64_t>(size));
      });
    }
    input["shape"] = std::move(shape);
  }

  void read_output(Message tensor, json::object& output) {
    while (const uint64_t field = next(tensor)) {
      if (field == 1) output["name"] = text(tensor);
      if (field == 2) read_parameter(tensor.message(), output);
    }
  }
};

template <class T>
void add_reals(std::string_view bytes, TensorReader& tensor) {
  if (bytes.size() % sizeof(T) != 0) throw protobuf::Malformed();
  for (size_t at = 0; at < bytes.size(); at += sizeof(T)) {
    T value = 0;
    std::memcpy(&value, bytes.data() + at, sizeof value);
    tensor.add(double{value});
  }
}

// An InferTensorContents has a field for each kind of element.
void read_contents(Message contents, TensorReader& tensor) {
  while (const uint64_t field = contents.next()) {
    if (field == 1) contents.for_each_integer([&](uint64_t flag) { tensor.add(flag != 0); });
    if (field == 2 || field == 3) {
      contents.for_each_integer([&](uint64_t bits) { tensor.add(static_cast<int64_t>(bits)); });
    }
    if (field == 4 || field == 5) contents.for_each_integer([&](uint64_t n) { tensor.add(n); });
    if (field == 6) add_reals<float>(contents.bytes(), tensor);
    if (field == 7) add_reals<double>(contents.bytes(), tensor);
    if (field == 8) tensor.add_text(contents.bytes());
  }
}

template <class F>
auto refusing_malformed(const F& read) {
  try {
    return read();
  } catch (const protobuf::Malformed&) {
    fail<InputError>("the request is not a valid ModelInferRequest message");
  }
}

}  // namespace

GrpcHead read_grpc_head(std::string_view message) {
  return refusing_malformed([&] {
    const GrpcRequest request(message, /*reads_tensors=*/false);
    const Fields fields(request.root, "the request");
    const bool has_id = fields.find("id", json::kind::string) != nullptr;
    return GrpcHead{std::string(request.model), std::string(request.version),
                    has_id ? fields.text("id") : "", read_call(fields.parameters())};
  });
}

Decoded decode_grpc(std::string_view message, const DecodeContext& context) {
  return refusing_malformed([&] {
    const GrpcRequest request(message, /*reads_tensors=*/true);
    const json::array& inputs = request.root.at("inputs").get_array();
    const auto has_contents = [](const auto& contents) { return !contents.empty(); };
    if (!request.raw.empty() && (request.raw.size() != inputs.size() ||
                                 std::ranges::any_of(request.contents, has_contents))) {
      fail<InputError>("give raw_input_contents for every input, or contents for every input");
    }
    RequestReader reader(context, message.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      TensorReader& tensor = reader.open(i, inputs[i]);
      std::ignore = Fields(inputs[i], tensor.subject()).parameters();  // Refuses shared memory.
      if (!request.raw.empty()) {
        tensor.read_bytes(request.raw[i]);
        continue;
      }
      tensor.begin_array();
      for (const Message& contents : request.contents[i]) read_contents(contents, tensor);
      tensor.end_array();
    }
    Decoded decoded = reader.finish({request.root, "the request"});
    decoded.format.is_grpc = true;
    return decoded;
  });
}

void write_grpc_reply(const ReplyHead& head, const std::vector<ReplyTensor>& tensors,
                      std::string& out) {
  protobuf::append_field(1, head.model, out);
  protobuf::append_field(2, head.version, out);
  protobuf::append_field(3, head.format.id.value_or(""), out);
  for (const ReplyTensor& tensor : tensors) {
    std::string shape, description;
    for (const int64_t size : tensor.shape) protobuf::append_varint(size, shape);
    protobuf::append_field(1, tensor.name, description);
    protobuf::append_field(2, tensor.datatype, description);
    protobuf::append_field(3, shape, description);
    protobuf::append_field(5, description, out);
  }
  for (const ReplyTensor& tensor : tensors) {
    protobuf::begin_field(6, tensor.binary_size(), out);
    tensor.append_binary(out);
  }
}

}  // namespace jitney::protocol
