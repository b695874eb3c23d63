#include "runtime/serving/servables/runners/conversation.h"

#include "runtime/common/text.h"

namespace jitney::serving {
namespace {

using Tickets = std::vector<std::future<Outcome>>;

std::optional<int64_t> number_or_null(const json::value& value) {
  return value.is_null() ? std::nullopt : std::optional(value.to_number<int64_t>());
}

json::object describe_error(const std::exception_ptr& error) {
  const auto describe = [](int status, const std::string& message) {
    return json::object{{"status", status}, {"error", message}};
  };
  try {
    std::rethrow_exception(error);
  } catch (const ModelError& own) {
    return describe(own.status, own.what());
  } catch (const InputError& input) {
    return describe(400, input.what());
  } catch (const Overloaded& overloaded) {
    return describe(503, overloaded.what());
  } catch (const std::exception& other) {
    return describe(500, message_of(other));
  }
}

std::future<Outcome> call_model(const Conversation& talk, const json::value& asked) {
  const auto promise = std::make_shared<std::promise<Outcome>>();
  std::future<Outcome> future = promise->get_future();
  Call call{.inputs = talk.process.read_arrays(asked.at("inputs").as_array()),
            .outputs = json::value_to<std::vector<std::string>>(asked.at("outputs")),
            .id = text_of(asked.at("id")),
            .parameters = text_of(asked.at("parameters")),
            .done = [promise](Outcome outcome) { promise->set_value(std::move(outcome)); }};
  if (const auto timeout = number_or_null(asked.at("timeout")))
    call.options.timeout.emplace(*timeout);
  if (asked.at("sequence").is_string()) call.options.sequence = text_of(asked.at("sequence"));
  call.options.sequence_start = asked.at("start").as_bool();
  call.options.sequence_end = asked.at("end").as_bool();
  for (const Call* caller : talk.calls) call.depth = std::max(call.depth, caller->depth + 1);
  if (talk.calls.empty()) {
    call.done({.error = std::make_exception_ptr(
                   Error("a model can call another only while it executes requests"))});
  } else {
    talk.dispatcher.submit(text_of(asked.at("model")), number_or_null(asked.at("version")),
                           std::move(call));
  }
  return future;
}

json::value wait_for_model(Process& process, std::future<Outcome> pending) {
  while (pending.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    if (!process.is_alive()) return nullptr;  // Sending this fails, with the reason.
  }
  const Outcome outcome = pending.get();
  if (outcome.error) return describe_error(outcome.error);
  return json::object{{"outputs", process.write_arrays(outcome.outputs)}};
}

json::value answer_question(const Conversation& talk, const json::value& kind,
                            const json::value& asked, Tickets& tickets) {
  if (kind == "call") {
    tickets.push_back(call_model(talk, asked));
    return tickets.size() - 1;
  }
  if (kind == "wait") {
    return wait_for_model(talk.process, std::move(tickets.at(asked.to_number<size_t>())));
  }
  if (kind == "is_cancelled") {
    const std::function<bool()>& abandoned =
        talk.calls.at(asked.to_number<size_t>())->options.abandoned;
    return abandoned && abandoned();
  }
  if (kind == "is_model_ready") {
    return talk.dispatcher.is_ready(text_of(asked.at(0)), number_or_null(asked.at(1)));
  }
  fail<Error>("the model's Python process has sent an unknown message");
}

}  // namespace

// Each message from the process is [kind, content].
json::value Conversation::hold(const json::value& order) const {
  Tickets tickets;
  process.send(order);
  while (true) {
    json::value message = process.receive(deadline);
    if (message.at(0) == "done") return std::move(message.at(1));
    process.send(answer_question(*this, message.at(0), message.at(1), tickets));
  }
}

Outcome read_outcome(const Process& process, const json::object& answer) {
  if (const json::value* error = answer.if_contains("error")) {
    return {.error = std::make_exception_ptr(
                ModelError(answer.at("status").to_number<int>(), text_of(*error)))};
  }
  Outcome outcome{.outputs = process.read_arrays(answer.at("outputs").as_array())};
  if (const json::value* http = answer.if_contains("http")) outcome.http = json::serialize(*http);
  return outcome;
}

}  // namespace jitney::serving
