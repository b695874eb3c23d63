#include "runtime/serving/protocol/inference.h"

#include "runtime/serving/protocol/encode.h"
#include "runtime/serving/protocol/images.h"

namespace jitney::protocol {
namespace {

// More JSON than this takes about a millisecond to decode.
constexpr size_t kInlineJson = size_t{256} << 10;

struct Inference : serving::QueuedCall {
  Inference(std::shared_ptr<const serving::Servable> model, Exchange own)
      : served(std::move(model)), exchange(std::move(own)) {}

  void succeed(const Model& model, c10::IValue result, bool) override {
    exchange.set_response(
        encode_inference(served->reply_head, format, model.signature(), model.outputs_of(result)));
  }
  void fail(const std::exception_ptr& error) override {
    exchange.set_response(error_response(error));
  }
  void deliver() override { exchange.send(); }

  std::shared_ptr<const serving::Servable> served;
  Exchange exchange;
  ReplyFormat format;
};

// A request that has not been decoded yet.
struct UndecodedRequest {
  std::unique_ptr<serving::QueuedCall> call;
  std::string body;
  std::optional<size_t> json_length;
  std::string form_type;  // The Content-Type, if it says that the body is a multipart form.
  Encoding encoding = Encoding::identity;
  std::function<bool()> abandoned;

  [[nodiscard]] Inference& inference() const { return static_cast<Inference&>(*call); }

  [[nodiscard]] Decoded decode(const Signature& signature, const ServerOptions& options) const {
    if (!json_length && is_image(body)) return decode_image(body, signature, options);
    if (form_type.empty()) return decode_inference(body, json_length, signature, options);
    return decode_image(image_in_form(body, form_type), signature, options);
  }

  void submit(const InferenceRoute& route) {
    const std::shared_ptr<serving::Endpoint> endpoint = inference().served->endpoint;
    const Signature& signature = endpoint->model().signature();
    if (encoding != Encoding::identity)
      body = decompress(body, encoding, route.options.max_body_bytes);
    Decoded decoded = decode(signature, route.options);
    inference().exchange.decoded = true;
    inference().exchange.inference_id = decoded.format.id.value_or("");
    inference().format = std::move(decoded.format);
    call->inputs = std::move(decoded.inputs);
    call->bytes = decoded.bytes;
    decoded.call.abandoned = std::move(abandoned);
    endpoint->submit(route.scheduler, call, std::move(decoded.call));
  }

  // Runs `step`, and answers the request with the error if it throws.
  template <class F>
  void guarded(const F& step) {
    try {
      step();
    } catch (const std::exception& error) {
      const bool overloaded = dynamic_cast<const Overloaded*>(&error) != nullptr;
      inference().served->endpoint->statistics()->update([&](serving::Counts& counts) {
        counts.fail(overloaded ? serving::Failure::rejected : serving::Failure::other,
                    serving::Clock::now() - call->arrived);
      });
      call->fail(std::current_exception());
      call->deliver();
    }
  }
};

}  // namespace

void InferenceRoute::accept(std::shared_ptr<const serving::Servable> served, Request request,
                            Exchange exchange) const {
  const auto pending = std::make_shared<UndecodedRequest>();
  pending->call = std::make_unique<Inference>(std::move(served), std::move(exchange));
  pending->guarded([&] {
    pending->inference().served->endpoint->check_room();
    pending->body = std::move(request.body);
    pending->abandoned = std::move(request.abandoned);
    pending->encoding = request_encoding(request.header("Content-Encoding"));
    pending->json_length = read_json_length(request.header(kJsonLengthHeader));
    if (!pending->json_length && !pending->body.starts_with('{')) {
      const std::string_view type = request.header("Content-Type").value_or("");
      if (is_form(type)) pending->form_type = type;
    }
    if (pending->encoding == Encoding::identity && pending->form_type.empty() &&
        !is_image(pending->body) &&
        pending->json_length.value_or(pending->body.size()) <= kInlineJson) {
      pending->submit(*this);
      if (!request.defer_flush) scheduler.flush();
      return;
    }
    decoders.submit(pending->body.size(), [pending, route = *this] {
      pending->guarded([&] { pending->submit(route); });
      route.scheduler.flush();
    });
  });
}

}  // namespace jitney::protocol
