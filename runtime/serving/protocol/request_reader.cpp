#include "runtime/serving/protocol/request_reader.h"

#include <set>

namespace jitney::protocol {
namespace {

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

TensorReader& RequestReader::open(size_t index, const json::value& input) {
  std::string name = Fields(input, "each input").text("name");
  TensorReader& reader = inputs_.try_emplace(index, input, name, body_bytes_).first->second;
  tensor_bytes_ += reader.bytes();
  if (tensor_bytes_ > context_.limits.max_tensor_bytes) {
    throw HttpError(413, c10::str("input '", name, "' takes the tensors over the limit of ",
                                  context_.limits.max_tensor_bytes,
                                  " bytes; send less, or raise --max-tensor-mb"));
  }
  if (reader.fits_in_body()) reserve_more(context_.memory, reader.bytes());
  // The strings are copies of parts of the body.
  if (reader.is_text() && !std::exchange(has_text_, true))
    reserve_more(context_.memory, body_bytes_);
  return reader;
}

TensorReader* RequestReader::find(size_t index) {
  const auto found = inputs_.find(index);
  return found == inputs_.end() ? nullptr : &found->second;
}

Decoded RequestReader::finish(const Fields& request) {
  Decoded decoded{{}, read_format(request), read_call(request.parameters())};
  const json::value* parameters = request.find("parameters", json::kind::object);
  if (parameters != nullptr && context_.keeps_parameters) {
    decoded.parameters = json::serialize(*parameters);
  }
  const std::vector<ValueSpec>& specs = context_.signature.inputs;
  for (auto& [index, reader] : inputs_) {
    const auto spec = std::ranges::find(specs, reader.name(), &ValueSpec::name);
    decoded.inputs.push_back(
        {reader.name(), reader.finish(spec == specs.end() ? nullptr : &*spec)});
  }
  return decoded;
}

}  // namespace jitney::protocol
