#include "runtime/serving/protocol/inference.h"

#include "runtime/serving/protocol/grpc_messages.h"
#include "runtime/serving/protocol/images.h"
#include "runtime/serving/protocol/routed_call.h"

namespace jitney::protocol {
namespace {

struct Inference : RoutedCall {
  using RoutedCall::RoutedCall;

  Response encode(const Model& model, const c10::IValue& result) override {
    const std::string version = sequence ? std::to_string(sequence->version) : served->version;
    return encode_inference({served->name, version, format, served->has_batch_axis},
                            model.signature(), model.outputs_of(result), *memory);
  }

  ReplyFormat format;
};

// A request that has not been decoded yet.
struct UndecodedRequest {
  std::unique_ptr<serving::QueuedCall> call;
  std::string body;
  std::optional<size_t> json_length;
  std::string form_type;  // The Content-Type, if it says that the body is a multipart form.
  bool is_grpc = false;
  Encoding encoding = Encoding::identity;
  std::function<bool()> abandoned;

  [[nodiscard]] Inference& inference() const { return static_cast<Inference&>(*call); }

  void read_headers(const Request& request) {
    inference().reply_encoding = response_encoding(request.header("Accept-Encoding"));
    encoding = request_encoding(request.header("Content-Encoding"));
    json_length = read_json_length(request.header(kJsonLengthHeader));
    if (json_length || body.starts_with('{')) return;
    const std::string_view type = request.header("Content-Type").value_or("");
    is_grpc = type == kGrpcMessageType;
    if (is_form(type)) form_type = type;
  }

  [[nodiscard]] bool is_quick_to_decode() const {
    return body.size() <= kMaxInlineBody && encoding == Encoding::identity && form_type.empty() &&
           (is_grpc || !is_image(body)) &&
           inference().served->endpoint->model().text_input() == nullptr;
  }

  [[nodiscard]] Decoded decode(const DecodeContext& context) const {
    if (is_grpc) return decode_grpc(body, context);
    if (!json_length && is_image(body)) return decode_image(body, context);
    if (form_type.empty()) return decode_inference(body, json_length, context);
    return decode_image(image_in_form(body, form_type), context);
  }

  void release_body() {
    inference().memory->set(inference().memory->bytes() - body.size());
    release(body);
  }

  void submit(const InferenceRoute& route) {
    const std::shared_ptr<serving::Endpoint> endpoint = inference().served->endpoint;
    Reservation& memory = *inference().memory;
    if (encoding != Encoding::identity) {
      std::string plain = decompress(body, encoding, route.options.max_body_bytes, memory);
      release_body();
      body = std::move(plain);
    }
    Decoded decoded = decode({endpoint->model().signature(), route.options, memory});
    // The reply's format holds copies of the names and the id, which came from the body.
    const size_t names = decoded.format.outputs.size() * sizeof(WantedOutput) +
                         (decoded.format.id ? 2 * decoded.format.id->size() : 0);
    release_body();
    reserve_more(memory, names);
    inference().exchange.decoded = true;
    inference().exchange.inference_id = decoded.format.id.value_or("");
    inference().format = std::move(decoded.format);
    call->inputs = std::move(decoded.inputs);
    endpoint->tokenize(*call);
    inference().reserve_for_texts();
    decoded.call.abandoned = std::move(abandoned);
    endpoint->submit(route.scheduler, call, std::move(decoded.call));
  }

  // Runs `step`, and answers the request with the error if it throws.
  template <class F>
  void guarded(const F& step) {
    try {
      step();
    } catch (const std::exception& error) {
      release(body);
      inference().refuse(error);
    }
  }
};

}  // namespace

void InferenceRoute::accept(std::shared_ptr<const serving::Servable> served, bool names_version,
                            Request request, Exchange exchange) const {
  const auto pending = std::make_shared<UndecodedRequest>();
  pending->call = std::make_unique<Inference>(std::move(served), std::move(exchange),
                                              std::make_shared<Reservation>(budget));
  pending->call->names_version = names_version;
  pending->call->has_batch_axis = pending->inference().served->has_batch_axis;
  pending->body = std::move(request.body);
  pending->abandoned = std::move(request.abandoned);
  pending->guarded([&] {
    pending->inference().served->endpoint->check_room();
    reserve(*pending->inference().memory, kRequestOverhead + pending->body.size());
    pending->read_headers(request);
    if (pending->is_quick_to_decode()) {
      pending->submit(*this);
      if (!request.defer_flush) scheduler.flush();
      return;
    }
    decoders.submit([pending, route = *this] {
      pending->guarded([&] { pending->submit(route); });
      route.scheduler.flush();
    });
  });
}

}  // namespace jitney::protocol
