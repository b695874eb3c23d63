#include "runtime/serving/protocol/inference.h"

#include "runtime/serving/protocol/grpc_messages.h"
#include "runtime/serving/protocol/images.h"
#include "runtime/serving/protocol/routed_call.h"

namespace jitney::protocol {
namespace {

struct Inference : RoutedCall {
  using RoutedCall::RoutedCall;

  Response encode(const Model& model, const c10::IValue& result) override {
    return encode_outputs(model.signature(), model.outputs_of(result));
  }
  Response encode_outputs(const Signature& signature, const NamedValues& outputs) {
    return encode_inference(
        {served->name, std::to_string(version()), format, served->has_batch_axis}, signature,
        outputs, *memory);
  }

  // For a model with a runner, this takes the place of succeed(), fail() and deliver().
  void finish(const serving::Outcome& outcome) {
    started = outcome.started;
    computed = serving::Clock::now();
    batch_rows = outcome.batch_rows;
    exchange.quotes_model = outcome.error && serving::is_model_error(outcome.error);
    try {
      if (outcome.error) std::rethrow_exception(outcome.error);
      exchange.version = outcome.version;
      respond_with_answer(encode_outputs(served->signature(), outcome.outputs));
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
    deliver();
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
    const serving::Servable& served = *inference().served;
    return body.size() <= kMaxInlineBody && encoding == Encoding::identity && form_type.empty() &&
           (is_grpc || !is_image(body)) &&
           (served.runner || served.endpoint->model().text_input() == nullptr);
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
    const std::shared_ptr<const serving::Servable> served = inference().served;
    Reservation& memory = *inference().memory;
    if (encoding != Encoding::identity) {
      std::string plain = decompress(body, encoding, route.options.max_body_bytes, memory);
      release_body();
      body = std::move(plain);
    }
    Decoded decoded =
        decode({served->signature(), route.options, memory, served->runner != nullptr});
    // The reply's format holds copies of the names and the id, which came from the body.
    const size_t names = decoded.format.outputs.size() * sizeof(WantedOutput) +
                         (decoded.format.id ? 2 * decoded.format.id->size() : 0);
    release_body();
    reserve_more(memory, names + decoded.parameters.size());
    inference().exchange.decoded = true;
    inference().exchange.inference_id = decoded.format.id.value_or("");
    inference().format = std::move(decoded.format);
    call->inputs = std::move(decoded.inputs);
    decoded.call.abandoned = std::move(abandoned);
    if (served->runner) return submit_to_runner(route, std::move(decoded));
    served->endpoint->tokenize(*call);
    inference().reserve_for_texts();
    served->endpoint->submit(route.scheduler, call, std::move(decoded.call));
  }

  void submit_to_runner(const InferenceRoute& route, Decoded decoded) {
    const std::shared_ptr<Inference> own(static_cast<Inference*>(call.release()));
    serving::Call passed{.inputs = std::move(own->inputs),
                         .options = std::move(decoded.call),
                         .id = own->format.id.value_or(""),
                         .parameters = std::move(decoded.parameters),
                         .names_version = own->names_version,
                         .done = [own](const serving::Outcome& outcome) { own->finish(outcome); }};
    for (const WantedOutput& output : own->format.outputs) passed.outputs.push_back(output.name);
    own->queued = serving::Clock::now();
    const serving::Dispatcher::Gathering until_the_flush;
    route.dispatcher.submit(own->served, std::move(passed));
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
    if (const auto& model = pending->inference().served; !model->runner)
      model->endpoint->check_room();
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
