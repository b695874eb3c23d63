#include "runtime/serving/protocol/inference.h"

#include "runtime/serving/protocol/encode.h"
#include "runtime/serving/protocol/pictures.h"

namespace jitney::protocol {
namespace {

// More JSON than this takes about a millisecond to decode.
constexpr size_t kInlineJson = size_t{256} << 10;

struct Inference : batching::Call {
  Inference(std::shared_ptr<const serving::Served> model, Exchange own)
      : served(std::move(model)), exchange(std::move(own)) {}

  void succeed(const Model& model, c10::IValue result, bool) override {
    exchange.prepare(
        encode_inference(served->reply_head, format, model.signature(), model.outputs_of(result)));
  }
  void fail(const std::exception_ptr& error) override { exchange.prepare(error_response(error)); }
  void deliver() override { exchange.send(); }

  std::shared_ptr<const serving::Served> served;
  Exchange exchange;
  ReplyFormat format;
};

// A request that has not been decoded yet.
struct Arrival {
  std::unique_ptr<batching::Call> call;
  std::string body;
  std::optional<size_t> json_length;
  std::string form_type;  // The Content-Type, if it says that the body is a multipart form.
  Encoding encoding = Encoding::identity;
  std::function<bool()> abandoned;

  [[nodiscard]] Inference& inference() const { return static_cast<Inference&>(*call); }

  [[nodiscard]] Decoded decode(const Signature& signature, const ServerOptions& options) const {
    if (!json_length && is_picture(body)) return decode_picture(body, signature, options);
    if (form_type.empty()) return decode_inference(body, json_length, signature, options);
    return decode_picture(picture_in_form(body, form_type), signature, options);
  }

  void submit(const Intake& intake) {
    const std::shared_ptr<batching::Endpoint> endpoint = inference().served->endpoint;
    const Signature& signature = endpoint->model().signature();
    if (encoding != Encoding::identity)
      body = decompress(body, encoding, intake.options.max_body_bytes);
    Decoded decoded = decode(signature, intake.options);
    inference().exchange.decoded = true;
    inference().exchange.inference_id = decoded.format.id.value_or("");
    inference().format = std::move(decoded.format);
    call->inputs = std::move(decoded.inputs);
    call->bytes = decoded.bytes;
    decoded.call.abandoned = std::move(abandoned);
    endpoint->submit(intake.scheduler, call, std::move(decoded.call));
  }

  // Answers with any failure of `step`.
  template <class F>
  void guarded(const F& step) {
    try {
      step();
    } catch (const std::exception& error) {
      const bool overloaded = dynamic_cast<const Overloaded*>(&error) != nullptr;
      inference().served->endpoint->statistics()->update([&](batching::Counts& counts) {
        counts.fail(overloaded ? batching::Failure::rejected : batching::Failure::other,
                    batching::Clock::now() - call->arrived);
      });
      call->fail(std::current_exception());
      call->deliver();
    }
  }
};

}  // namespace

void Intake::accept(std::shared_ptr<const serving::Served> served, Request request,
                    Exchange exchange) const {
  const auto arrival = std::make_shared<Arrival>();
  arrival->call = std::make_unique<Inference>(std::move(served), std::move(exchange));
  arrival->guarded([&] {
    arrival->inference().served->endpoint->check_room();
    arrival->body = std::move(request.body);
    arrival->abandoned = std::move(request.abandoned);
    arrival->encoding = request_encoding(request.header("Content-Encoding"));
    arrival->json_length = read_json_length(request.header(kJsonLengthHeader));
    if (!arrival->json_length && !arrival->body.starts_with('{')) {
      const std::string_view type = request.header("Content-Type").value_or("");
      if (is_form(type)) arrival->form_type = type;
    }
    if (arrival->encoding == Encoding::identity && arrival->form_type.empty() &&
        !is_picture(arrival->body) &&
        arrival->json_length.value_or(arrival->body.size()) <= kInlineJson) {
      arrival->submit(*this);
      if (!request.corked) scheduler.flush();
      return;
    }
    decoders.submit(arrival->body.size(), [arrival, intake = *this] {
      arrival->guarded([&] { arrival->submit(intake); });
      intake.scheduler.flush();
    });
  });
}

}  // namespace jitney::protocol
