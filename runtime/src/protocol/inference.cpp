#include "protocol/inference.h"

#include "protocol/encode.h"
#include "text.h"

namespace jitney::protocol {
namespace {

// More JSON than this takes about a millisecond to decode.
constexpr size_t kInlineJson = size_t{256} << 10;
constexpr int64_t kClassesForPictures = 5;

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

bool is_picture(std::string_view body) {
  using namespace std::string_view_literals;
  static constexpr std::string_view kMarks[] = {"\xFF\xD8\xFF", "\x89PNG", "RIFF",   "GIF8",
                                                "BM",           "II*\0"sv, "MM\0*"sv};
  return std::ranges::any_of(kMarks, [&](std::string_view mark) { return body.starts_with(mark); });
}

Decoded decode_picture(std::string_view body, const Signature& signature,
                       const ServerOptions& options) {
  if (!options.decode_image) throw Refusal(415, "this server takes no pictures; send a tensor");
  const auto required = [](const ValueSpec& spec) { return !spec.optional; };
  const auto input = std::ranges::find_if(signature.inputs, required);
  if (std::ranges::count_if(signature.inputs, required) != 1) {
    fail<InputError>("a picture can be sent only to a model with one input, and this one has: ",
                     join_names(signature.inputs));
  }
  Decoded decoded;
  const at::Tensor pixels = options.decode_image(body, *input);
  decoded.inputs.push_back({input->name, pixels});
  decoded.bytes = pixels.nbytes();
  if (std::ranges::any_of(signature.outputs,
                          [](const auto& spec) { return !spec.labels.empty(); })) {
    for (const ValueSpec& spec : signature.outputs) {
      decoded.format.outputs.push_back(
          {spec.name, false, spec.labels.empty() ? 0 : kClassesForPictures});
    }
  }
  return decoded;
}

// A request that has not been decoded yet.
struct Arrival {
  std::unique_ptr<batching::Call> call;
  std::string body;
  std::optional<size_t> json_length;
  Encoding encoding = Encoding::identity;
  std::function<bool()> abandoned;

  [[nodiscard]] Inference& inference() const { return static_cast<Inference&>(*call); }

  void submit(const Intake& intake) {
    const std::shared_ptr<batching::Endpoint> endpoint = inference().served->endpoint;
    const Signature& signature = endpoint->model().signature();
    if (encoding != Encoding::identity)
      body = decompress(body, encoding, intake.options.max_body_bytes);
    Decoded decoded = !json_length && is_picture(body)
                          ? decode_picture(body, signature, intake.options)
                          : decode_inference(body, json_length, signature, intake.options);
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
    if (arrival->encoding == Encoding::identity && !is_picture(arrival->body) &&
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
