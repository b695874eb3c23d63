#include "runtime/serving/protocol/routed_call.h"

#include "runtime/serving/protocol/responses.h"

namespace jitney::protocol {

RoutedCall::RoutedCall(std::shared_ptr<const serving::Servable> model, Exchange own,
                       std::shared_ptr<Reservation> reserved)
    : served(std::move(model)), exchange(std::move(own)), memory(std::move(reserved)) {
  served->use.begin();
}

void RoutedCall::refuse(const std::exception& error) {
  const bool overloaded = dynamic_cast<const Overloaded*>(&error) != nullptr;
  const serving::Failure why = overloaded ? serving::Failure::rejected : serving::Failure::other;
  served->statistics()->update(
      [&](serving::Counts& counts) { counts.fail(why, serving::Clock::now() - arrived); });
  fail(std::current_exception());
  deliver();
}

void RoutedCall::reserve_for_texts() {
  size_t bytes = 0;
  for (const Tokens& text : texts) bytes += sizeof(Tokens) + text.capacity() * sizeof(Token);
  if (bytes > 0) reserve_more(*memory, bytes);
}

void RoutedCall::succeed(const Model& model, c10::IValue result, bool /*shared*/) {
  respond_with_answer(encode(model, result));
}

int64_t RoutedCall::version() const {
  if (exchange.version) return *exchange.version;
  return sequence ? sequence->version : std::stoll(served->version);
}

void RoutedCall::respond_with_answer(Response response) {
  compress(response, reply_encoding, *memory);
  response.memory = memory;
  respond(std::move(response));
}

void RoutedCall::fail(const std::exception_ptr& error) {
  inputs.clear();
  memory->set(0);
  respond(error_response(error));
}

void RoutedCall::respond(Response response) {
  end_use();  // Now, since the client's next request may arrive before this object is gone.
  exchange.model = served->name;
  exchange.version = version();
  if (queued) {
    const auto end = computed ? *computed : serving::Clock::now();
    exchange.phases.decode = *queued - arrived;
    exchange.phases.queue = started.value_or(end) - *queued;
    if (started) exchange.phases.compute = end - *started;
    if (started) exchange.batch_size = batch_rows;
  }
  exchange.set_response(std::move(response));
}

void RoutedCall::end_use() {
  if (std::exchange(is_in_use_, false)) served->use.end();
}

}  // namespace jitney::protocol
