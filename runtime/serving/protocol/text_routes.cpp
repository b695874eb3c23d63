#include "runtime/serving/protocol/text_routes.h"

#include "runtime/serving/protocol/path.h"
#include "runtime/serving/protocol/routed_call.h"
#include "runtime/serving/protocol/text_tasks.h"

namespace jitney::protocol {
namespace {

struct TextCall : RoutedCall {
  using RoutedCall::RoutedCall;

  Response encode(const Model& /*model*/, const c10::IValue& result) override {
    const c10::IValue first = Model::name_outputs(result).at(0).value;
    const at::Tensor output = first.toTensor().to(at::kCPU, at::kFloat).contiguous();
    const std::span values(output.const_data_ptr<float>(), output.numel());
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      throw Error("the model answered with NaN or infinity; check its weights");
    }
    Response response{.body = reply(served->name, output)};
    memory->set(response.body.capacity());
    return response;
  }

  decltype(TextTask::reply) reply;
};

// Counts a parsed body against the memory budget as it grows. A list of numbers takes a dozen times
// the size of its text.
class BudgetedMemory : public boost::container::pmr::memory_resource {
 public:
  explicit BudgetedMemory(Reservation& memory) : memory_(memory) {}

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    reserve_more(memory_, bytes);
    return ::operator new(bytes);
  }
  void do_deallocate(void* block, size_t bytes, size_t /*alignment*/) override {
    ::operator delete(block);
    memory_.set(memory_.bytes() - bytes);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  Reservation& memory_;
};

bool takes_text(const serving::Servable& served) {
  return !served.runner && served.endpoint->model().text_input() != nullptr;
}

bool suits(TextApi api, const serving::Servable& served) {
  if (!takes_text(served)) return false;
  const Model& model = served.endpoint->model();
  return api == TextApi::openai_embeddings ? embedding_size(model).has_value() : is_reranker(model);
}

const std::shared_ptr<const serving::Servable>& latest(const serving::ModelVersions& entry) {
  return entry.versions.rbegin()->second;
}

[[noreturn]] void refuse_model(const serving::Catalog& models, std::string_view name) {
  throw HttpError(404, c10::str("there is no model '", name.substr(0, 200), "'; the models are: ",
                                join(models, [](const auto& entry) { return entry.first; })));
}

// Without a `model`, the request is for the only one that could answer it.
const serving::Catalog::value_type& find_model(const serving::Catalog& models, const Fields& fields,
                                               TextApi api) {
  if (const json::value* name = fields.find("model", json::kind::string)) {
    const auto found = models.find(std::string_view(name->get_string()));
    if (found == models.end()) refuse_model(models, name->get_string());
    return *found;
  }
  const auto may_suit = [&](const serving::Catalog::value_type& model) {
    const serving::ModelVersions& entry = model.second;
    return entry.versions.empty() ? entry.is_loading || entry.is_available()
                                  : suits(api, *latest(entry));
  };
  if (std::ranges::count_if(models, may_suit) != 1) {
    fields.refuse("needs 'model', one of: ",
                  join(models, [](const auto& entry) { return entry.first; }));
  }
  return *std::ranges::find_if(models, may_suit);
}

void require_suitable(const std::string& name, const serving::ModelVersions& entry, TextApi api) {
  if (entry.versions.empty() && (entry.is_loading || entry.is_available())) {
    fail<Overloaded>("model '", name, "' is still loading; try again shortly");
  }
  if (entry.versions.empty()) {
    fail<InputError>("model '", name, "' is not loaded: ", entry.problem.value_or(""));
  }
  if (!takes_text(*latest(entry))) {
    fail<InputError>("model '", name, "' does not take text; store its tokenizer in it with ",
                     "jitney prepare --tokenizer");
  }
  if (suits(api, *latest(entry))) return;
  fail<InputError>("model '", name, "' does not return ",
                   api == TextApi::openai_embeddings
                       ? "one embedding for each text; prepare it with --pooling"
                       : "one score for each pair of texts; use a cross-encoder",
                   ", or call /v2/models/NAME/infer");
}

Response list_models(const serving::Catalog& models, const Path& path) {
  const auto describe = [](const std::string& name) {
    return json::object{{"id", name}, {"object", "model"}, {"created", 0}, {"owned_by", "jitney"}};
  };
  if (path.size() > 2) {
    const auto found = models.find(path[2]);
    if (path.size() > 3 || found == models.end() || !found->second.is_available()) {
      refuse_model(models, path[2]);
    }
    return {.body = json::serialize(describe(found->first))};
  }
  json::array all;
  for (const auto& [name, entry] : models) {
    if (entry.is_available()) all.push_back(describe(name));
  }
  return {.body = json::serialize(json::object{{"object", "list"}, {"data", std::move(all)}})};
}

// A request whose body has not been read. Only the body names its model.
class UnreadRequest {
 public:
  UnreadRequest(const TextRoutes& routes, Request request, Exchange exchange)
      : routes_(routes),
        request_(std::move(request)),
        exchange_(std::move(exchange)),
        memory_(std::make_shared<Reservation>(routes.inference.budget)) {}

  // Call this while the request's headers can be read.
  void admit() {
    reserve(*memory_, kRequestOverhead + request_.body.size());
    request_.header = copy_of_headers(request_);
  }

  void submit(bool has_waited) {
    const TextApi api = text_api_of(request_).value_or(TextApi::openai_embeddings);
    BudgetedMemory budgeted(*memory_);
    json::monotonic_resource storage(request_.body.size() + 256, &budgeted);
    std::optional<json::value> body = parse(storage);
    const auto models = routes_.catalog.read();
    const auto& [name, entry] = find_model(*models, Fields(*body, "the request"), api);
    if (entry.loads_on_demand && !has_waited &&
        routes_.on_demand.hold(name, !entry.versions.empty(), request_, exchange_)) {
      return;
    }
    require_suitable(name, entry, api);

    auto owned = std::make_unique<TextCall>(latest(entry), std::move(exchange_), memory_);
    TextCall& call = *owned;
    call_ = std::move(owned);
    const std::shared_ptr<serving::Endpoint> endpoint = call.served->endpoint;
    call.arrived = arrived_;
    call.reply_encoding = response_encoding(request_.header("Accept-Encoding"));
    endpoint->check_room();
    TextTask task = api == TextApi::openai_embeddings ? read_embeddings(*body, endpoint->model())
                                                      : read_rerank(*body, endpoint->model(), api);
    body.reset();
    storage.release();
    release(request_.body);
    call.texts = std::move(task.texts);
    call.reply = std::move(task.reply);
    call.exchange.decoded = true;
    reserve(*memory_, kRequestOverhead + task.reply_bytes);
    call.reserve_for_texts();
    endpoint->submit(routes_.inference.scheduler, call_,
                     {.abandoned = std::move(request_.abandoned)});
    routes_.inference.scheduler.flush();
  }

  // Runs `step`, and answers the request with the error if it throws.
  template <class F>
  void guarded(const F& step) {
    try {
      step();
    } catch (const std::exception& error) {
      release(request_.body);
      call_ ? static_cast<TextCall&>(*call_).refuse(error)
            : exchange_.answer(error_response(std::current_exception()));
    }
  }

 private:
  [[nodiscard]] json::value parse(json::monotonic_resource& storage) const {
    const ServerOptions& options = routes_.inference.options;
    const Encoding encoding = request_encoding(request_.header("Content-Encoding"));
    const bool is_plain = encoding == Encoding::identity;
    const std::string plain =
        is_plain ? "" : decompress(request_.body, encoding, options.max_body_bytes, *memory_);
    BudgetedMemory for_stack(*memory_);
    json::parser parser(&for_stack, parse_options(options.max_json_depth));
    parser.reset(&storage);
    boost::system::error_code error;
    parser.write(without_byte_order_mark(is_plain ? request_.body : plain), error);
    try {
      check_parsed(error, options.max_json_depth);
    } catch (const std::invalid_argument& cause) {
      fail<InputError>("the request is not valid JSON in UTF-8 (", cause.what(), ")");
    }
    return parser.release();
  }

  const TextRoutes& routes_;
  Request request_;
  Exchange exchange_;  // Until it moves into the call.
  std::shared_ptr<Reservation> memory_;
  std::unique_ptr<serving::QueuedCall> call_;
  serving::Clock::time_point arrived_ = serving::Clock::now();
};

}  // namespace

std::optional<Response> TextRoutes::route(Request& request, Exchange& exchange) const {
  if (text_api_of(request) == TextApi::openai_models) {
    if (request.method != "GET" && request.method != "HEAD") {
      throw HttpError(405, request.method + " is not allowed here; use GET", "GET, HEAD");
    }
    return list_models(*catalog.read(), split_path(request.target));
  }
  if (request.method != "POST") {
    throw HttpError(405, request.method + " is not allowed here; use POST", "POST");
  }
  const auto unread =
      std::make_shared<UnreadRequest>(*this, std::move(request), std::move(exchange));
  unread->guarded([&] {
    unread->admit();
    inference.decoders.submit([unread] { unread->guarded([&] { unread->submit(false); }); });
  });
  return std::nullopt;
}

void TextRoutes::resume(Request request, Exchange exchange) const {
  UnreadRequest unread(*this, std::move(request), std::move(exchange));
  unread.guarded([&] {
    unread.admit();
    unread.submit(/*has_waited=*/true);
  });
}

}  // namespace jitney::protocol
