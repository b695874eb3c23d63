#include "runtime/serving/grpc/call.h"

#include <boost/beast/core/string.hpp>

#include "runtime/common/json.h"
#include "runtime/common/protobuf.h"
#include "runtime/common/text.h"
#include "runtime/serving/protocol/compression.h"
#include "runtime/serving/protocol/grpc_messages.h"
#include "runtime/serving/protocol/inference.h"

namespace jitney::grpc {
namespace {

using namespace std::chrono_literals;
using protocol::error_response;
using protocol::HttpError;

constexpr std::string_view kService = "/inference.GRPCInferenceService/";
constexpr size_t kPrefixBytes = 5;  // Whether the message is compressed, and its size.
// A stream is not read further while this many of its requests are unanswered.
constexpr size_t kMaxInFlight = 256;
constexpr size_t kUncountedBytes = 16 << 10;
// An error's text travels in a header, and clients refuse large ones.
constexpr size_t kMaxErrorBytes = 1500;
constexpr auto kHealthInterval = 1s;
// Once the server stops, an open stream is read for this long.
constexpr auto kStreamClosingTime = 1s;

std::string percent_encoded(std::string_view text, bool keeps_punctuation) {
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte < 127 && (std::isalnum(byte) != 0 || c == '_' || c == '-' || c == '.' ||
                       (keeps_punctuation && c >= ' ' && c != '%'))) {
      out += c;
    } else {
      out += {'%', "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16]};
    }
  }
  return out;
}

std::string error_text(const Response& response) {
  return text_of(parse_json(response.body).at("error"));
}

Status status_of(const Response& response) {
  constexpr int kInternal = 13;
  static const std::map<int, int> codes = {{400, 3},  {401, 16}, {403, 7},  {404, 5}, {408, 4},
                                           {409, 6},  {499, 1},  {410, 10}, {413, 8}, {415, 12},
                                           {501, 12}, {503, 14}, {504, 4}};
  const auto found = codes.find(response.status);
  std::string text = error_text(response);
  if (size_t end = kMaxErrorBytes; text.size() > end) {
    while ((text[end] & 0xC0) == 0x80) --end;  // Not inside a character.
    text.resize(end);
  }
  return {found == codes.end() ? kInternal : found->second, percent_encoded(text, true)};
}

Status refusal(int status, const std::string& message) {
  return status_of(error_response(status, message));
}

std::string infer_route(std::string_view model, std::string_view version) {
  // An empty name would change the route, so "/" stands in for it, which is no model's name.
  std::string route = "/v2/models/" + percent_encoded(model.empty() ? "/" : model, false);
  if (!version.empty()) route += "/versions/" + percent_encoded(version, false);
  return route + "/infer";
}

// The start of a ModelStreamInferResponse, which `response.body` completes.
std::string stream_reply_head(const std::string& id, Response& response) {
  std::string head, fields, parameter;
  protobuf::append_field(1, "triton_final_response", parameter);
  protobuf::append_field(2, "\x08\x01", parameter);
  protobuf::append_field(4, parameter, fields);
  if (response.status != 200) {
    protobuf::append_field(1, error_text(response), head);
    if (is_utf8(id)) protobuf::append_field(3, id, fields);
    response.body.clear();
  }
  protobuf::begin_field(2, fields.size() + response.body.size(), head);
  return head + fields;
}

}  // namespace

// One message, from its arrival until its reply has been taken.
struct Call::Pending : http::Receiver {
  ~Pending() override { protocol::release(response.body); }

  // Callable from any thread.
  void answer(http::ServerContext& context, Response given) {
    arrived = std::move(given);
    context.post_reply(this);
  }

  void on_reply() override {
    const std::shared_ptr<Call> owner = std::move(call);
    owner->on_reply(*this, std::exchange(arrived, {}));
  }

  std::shared_ptr<Call> call;  // Set while a reply is due, which keeps this object alive.
  bool is_compressed = false, is_answered = false;
  std::string id;
  std::string head;            // The output is this, and then the response's body.
  Response arrived, response;  // As another thread left it, and as it is sent.
  size_t taken = 0;
};

Call::Call(http::ServerContext& context, Shared& shared, std::shared_ptr<Transport> transport,
           int32_t id)
    : context_(context),
      shared_(shared),
      transport_(std::move(transport)),
      id_(id),
      arriving_(context.service.memory_budget()) {
  ++shared_.open_calls;
}

Call::~Call() { --shared_.open_calls; }

void Call::on_header(std::string_view name, std::string_view value) {
  constexpr size_t kMaxValue = 4096;
  value = value.substr(0, kMaxValue);
  if (name == ":path") path_ = value;
  if (name == "grpc-encoding") encoding_ = value;
  if ((name == "authorization" || name == "x-api-key" || name == "x-request-id" ||
       name == "traceparent") &&
      std::ranges::count(headers_, name, [](const auto& pair) { return pair.first; }) == 0) {
    headers_.emplace_back(name, value);
  }
}

void Call::on_headers_end() {
  static const std::map<std::string, Kind, std::less<>> kinds = {
      {c10::str(kService, "ModelInfer"), Kind::infer},
      {c10::str(kService, "ModelStreamInfer"), Kind::stream},
      {c10::str(kService, "ServerLive"), Kind::live},
      {c10::str(kService, "ServerReady"), Kind::ready},
      {"/grpc.health.v1.Health/Check", Kind::check},
      {"/grpc.health.v1.Health/Watch", Kind::watch}};
  if (const auto found = kinds.find(path_); found != kinds.end()) {
    kind_ = found->second;
  } else if (!path_.starts_with(kService)) {
    return finish(refusal(501, c10::str("there is no such service; call ", kService)));
  }
  const bool is_probe = kind_ == Kind::live || kind_ == Kind::ready || kind_ == Kind::check;
  if (shared_.open_calls > context_.options.max_connections * (is_probe ? 2 : 1)) {
    finish(refusal(503, "the server has too many open calls; try again shortly"));
  }
}

bool Call::is_paused() const { return awaited_ != nullptr || pending_.size() >= kMaxInFlight; }

void Call::on_data(std::string_view bytes) {
  try {
    const size_t used = held_.empty() ? read_messages(bytes) : 0;
    if (is_reading_) held_ += bytes.substr(used);
    const size_t total = message_.size() + held_.size();
    protocol::reserve(arriving_, total > kUncountedBytes ? total : 0);
  } catch (const Error&) {
    finish(status_of(error_response(std::current_exception())));
  }
}

void Call::on_data_end() {
  has_data_ended_ = true;
  resume();
}

void Call::resume() {
  if (!held_.empty() && !is_paused()) on_data(std::exchange(held_, {}));
  if (!has_data_ended_ || !held_.empty() || !is_reading_) return;
  const bool is_whole = kind_ == Kind::stream && !is_inside_message();
  finish(is_whole ? Status{} : refusal(400, "the call has no message, or only a part of one"));
}

size_t Call::read_messages(std::string_view bytes) {
  size_t used = 0;
  const auto fill = [&](std::string& buffer, size_t size) {
    const std::string_view part = bytes.substr(used, size - buffer.size());
    buffer += part;
    used += part.size();
    return buffer.size() == size;
  };
  while (used < bytes.size() && is_reading_ && !is_paused()) {
    if (prefix_.size() < kPrefixBytes) {
      if (prefix_.empty()) message_began_ = http::Clock::now();
      if (!fill(prefix_, kPrefixBytes)) break;
      message_size_ = 0;
      for (const char byte : prefix_.substr(1)) {
        message_size_ = message_size_ << 8 | static_cast<uint8_t>(byte);
      }
      if (message_size_ > context_.options.max_body_bytes) {
        throw HttpError(
            413, c10::str("the message is over the limit of ", context_.options.max_body_bytes,
                          " bytes; send less, or raise --max-body-mb"));
      }
      message_.reserve(message_size_);  // The pages take memory only as they are written.
    }
    if (fill(message_, message_size_)) on_message();
  }
  transport_->on_consumed(id_, used);
  return used;
}

Call::Pending& Call::add_pending() { return *pending_.emplace_back(std::make_unique<Pending>()); }

void Call::on_message() {
  Pending& pending = add_pending();
  pending.is_compressed = prefix_[0] != 0;
  prefix_.clear();
  std::string message = std::exchange(message_, {});
  arriving_.set(0);
  if (kind_ != Kind::stream) is_reading_ = false;
  pending.is_compressed ? decompress(pending, std::move(message))
                        : submit(pending, std::move(message));
}

void Call::decompress(Pending& pending, std::string message) {
  awaited_ = &pending;
  pending.call = shared_from_this();
  const auto memory = std::make_shared<serving::Reservation>(context_.service.memory_budget());
  try {
    protocol::reserve(*memory, message.size());
    shared_.decompressor.submit([&context = context_, &pending, memory,
                                 message = std::move(message),
                                 encoding = protocol::request_encoding(encoding_)]() mutable {
      Response response{.body = {}, .memory = memory};
      try {
        response.body =
            protocol::decompress(message, encoding, context.options.max_body_bytes, *memory);
      } catch (const std::exception&) {
        response = error_response(std::current_exception());
      }
      protocol::release(message);
      memory->set(response.body.size());
      pending.answer(context, std::move(response));
    });
  } catch (const Error&) {
    pending.answer(context_, error_response(std::current_exception()));
  }
}

void Call::submit(Pending& pending, std::string message) {
  pending.call = shared_from_this();
  try {
    if (kind_ == Kind::infer || kind_ == Kind::stream) {
      submit_inference(pending, std::move(message));
    } else if (kind_ == Kind::live) {
      pending.answer(context_, {.body = "\x08\x01"});
    } else if (kind_ == Kind::management) {
      if (message.size() > kUncountedBytes) throw HttpError(413, "the message is over 16 KiB");
      send(pending, shared_.handlers.management,
           {"POST", path_.substr(kService.size()), std::move(message), nullptr});
    } else {
      send(pending, shared_.handlers.gateway, {"GET", "/v2/health/ready", "", nullptr});
    }
  } catch (const Error&) {
    pending.answer(context_, error_response(std::current_exception()));
  }
}

void Call::submit_inference(Pending& pending, std::string message) {
  const protocol::GrpcHead head = protocol::read_grpc_head(message);
  pending.id = head.id.substr(0, kMaxErrorBytes);
  // A large step is decoded on another thread, where the sequence's next step could overtake it.
  if (head.call.sequence && message.size() > protocol::kMaxInlineBody) awaited_ = &pending;
  send(pending, shared_.handlers.gateway,
       {"POST", infer_route(head.model.substr(0, 1024), head.version.substr(0, 64)),
        std::move(message), nullptr});
}

void Call::send(Pending& pending, const Forward& forward, Request request) {
  const auto find = [](const auto& headers,
                       std::string_view name) -> std::optional<std::string_view> {
    const auto is = [&](std::string_view other) {
      return boost::beast::iequals({name.data(), name.size()}, {other.data(), other.size()});
    };
    if (is("content-type")) return protocol::kGrpcMessageType;
    for (const auto& [key, value] : headers) {
      if (is(key)) return value;
    }
    return std::nullopt;
  };
  request.abandoned = [flag = cancelled_] { return flag->load(); };
  Reply reply = [&context = context_, &pending](Response response) {
    pending.answer(context, std::move(response));
  };
  if (!forward) {
    request.header = [&](std::string_view name) { return find(headers_, name); };
    request.defer_flush = true;
    context_.service.handle(std::move(request), std::move(reply));
    return context_.flush_soon();
  }
  request.header = [find, own = headers_](std::string_view name) { return find(own, name); };
  const auto memory = std::make_shared<serving::Reservation>(context_.service.memory_budget());
  protocol::reserve(*memory, request.body.size() > kUncountedBytes ? request.body.size() : 0);
  shared_.forwarder.submit(
      [&forward, memory, request = std::move(request), reply = std::move(reply)]() mutable {
        memory->set(0);
        forward(std::move(request), std::move(reply));
      });
}

void Call::on_reply(Pending& pending, Response response) {
  if (awaited_ == &pending) awaited_ = nullptr;
  if (*cancelled_) return protocol::release(response.body);
  if (std::exchange(pending.is_compressed, false)) {
    if (response.status != 200) {
      pending_.pop_back();
      if (status_ && status_->code == 0) status_.reset();
      return finish(status_of(response));
    }
    response.memory.reset();
    submit(pending, std::move(response.body));
    return resume();
  }
  pending.response = std::move(response);
  pending.is_answered = true;
  if (&pending == pending_.front().get()) last_reply_ = http::Clock::now();
  frame(pending);
  resume();
  transport_->on_output(id_);
}

void Call::frame(Pending& pending) {
  Response& response = pending.response;
  if (kind_ == Kind::ready || kind_ == Kind::check || kind_ == Kind::watch) {
    const bool is_ready = response.status == 200;
    response = {.body = is_ready ? "\x08\x01" : kind_ == Kind::ready ? "" : "\x08\x02"};
  }
  if (kind_ == Kind::stream) {
    pending.head = stream_reply_head(pending.id, response);
  } else if (response.status != 200) {
    finish(status_of(response));
    return pending_.clear();
  } else if (kind_ != Kind::watch) {
    finish({});
  } else if (std::exchange(last_health_, response.body) == response.body) {
    return pending_.clear();
  }
  const size_t size = pending.head.size() + response.body.size();
  if (size > INT32_MAX) {
    response = error_response(413, "the reply is over the 2 GiB that gRPC carries; use HTTP");
    if (kind_ != Kind::stream) status_.reset();
    return frame(pending);
  }
  const auto byte = [&](int index) { return static_cast<char>(size >> (8 * index)); };
  pending.head.insert(0, std::string{0, byte(3), byte(2), byte(1), byte(0)});
}

void Call::finish(Status status) {
  is_reading_ = false;
  protocol::release(message_);
  protocol::release(held_);
  arriving_.set(0);
  if (!status_) status_ = std::move(status);
  transport_->on_output(id_);
}

bool Call::on_tick(http::Clock::time_point now) {
  const ServerOptions& options = context_.options;
  const auto is_late = [&](http::Clock::time_point since) {
    return std::chrono::duration<double>(now - since) > options.io_timeout;
  };
  const bool is_arriving = is_reading_ && (is_inside_message() || kind_ != Kind::stream);
  if (is_arriving && is_late(message_began_)) {
    finish(
        refusal(408, "the request took too long to arrive; send it faster, or raise --io-timeout"));
  }
  const bool is_endless = kind_ == Kind::watch || (kind_ == Kind::stream && is_reading_);
  if (context_.stopping && !status_ &&
      (is_arriving ? now > context_.give_up_at
                   : is_endless && now > context_.stopped_at + kStreamClosingTime)) {
    finish(refusal(503, "the server is shutting down; send the request elsewhere"));
  }
  if (kind_ == Kind::watch && last_health_ && !status_ && pending_.empty() &&
      now > last_reply_ + kHealthInterval) {
    submit(add_pending(), {});
  }
  return !has_output() || !is_late(last_reply_);
}

void Call::cancel() {
  *cancelled_ = true;
  is_reading_ = false;
  protocol::release(message_);
  protocol::release(held_);
  arriving_.set(0);
  std::erase_if(pending_, [](const auto& pending) { return pending->is_answered; });
}

bool Call::has_output() const { return !pending_.empty() && pending_.front()->is_answered; }

size_t Call::take_output(char* to, size_t room) {
  size_t written = 0;
  while (written < room && has_output()) {
    Pending& first = *pending_.front();
    const std::string_view rest =
        first.taken < first.head.size()
            ? std::string_view(first.head).substr(first.taken)
            : std::string_view(first.response.body).substr(first.taken - first.head.size());
    const size_t count = rest.copy(to + written, room - written);
    written += count;
    first.taken += count;
    if (first.taken < first.head.size() + first.response.body.size()) continue;
    pending_.pop_front();
    last_reply_ = http::Clock::now();
  }
  resume();
  return written;
}

const Status* Call::status() const { return status_ && pending_.empty() ? &*status_ : nullptr; }

}  // namespace jitney::grpc
