// The Open Inference Protocol with no socket in sight: request in, response out.
#pragma once

#include <string_view>

#include "jitney/batcher.h"

namespace jitney {

enum class LogFormat : uint8_t { text, json };
// `failures` leaves out whatever clients sent. `all` has errors' messages, which may quote it.
enum class RequestLog : uint8_t { none, failures, all };

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 asks the system for a free one.
  // Batches that run at once; they share the thread budget equally. By default there is one for
  // every four threads and at least two, and a request that is alone gets the whole budget.
  std::optional<int> workers;
  // Waiting requests past either of these get 503. The first is for each model.
  size_t max_queue_requests = 1024;
  size_t max_queue_bytes = size_t{1} << 30;
  size_t max_body_bytes = size_t{64} << 20;  // After decompression too.
  // For a request to arrive or a reply to leave; it also ends idle connections.
  std::chrono::milliseconds io_timeout{60'000};

  size_t max_tensor_bytes = size_t{256} << 20;  // A request's tensors together.
  int max_json_depth = 32;
  size_t max_connections = 10'000;
  // After this long, stop() refuses what is still waiting.
  std::chrono::milliseconds shutdown_timeout{30'000};
  // With a key, every route but health needs `Authorization: Bearer KEY` or `X-API-Key: KEY`.
  // The default is the environment variable JITNEY_API_KEY. An empty key is an error.
  std::optional<std::string> api_key = std::nullopt;
  // The origins whose web pages may call the server, such as "https://app.example.com", or "*".
  // A server on loopback also accepts their hosts as the Host header, and an entry may be a bare
  // host for that purpose. Any other Origin or Host gets 403.
  std::vector<std::string> allow_origins = {};
  RequestLog request_log = RequestLog::none;  // To stderr.
  LogFormat log_format = LogFormat::text;

  // These two run on threads apart from those of inference and I/O, and throw InputError.
  // Turns an uploaded picture into a model's only input.
  std::function<at::Tensor(std::string_view bytes, const ValueSpec& input)> decode_image = nullptr;
  // Loads or unloads a model by name. Without it, clients cannot.
  std::function<void(const std::string& name, bool load)> control = nullptr;
};

struct Deployment {
  int64_t version = 1;
  QueueOptions queue = {};
  // For the config route, as JSON. By default it is made from the signature.
  std::optional<std::string> config = std::nullopt;
};

struct Deployed {
  bool batches;
  std::string reason;  // Why, or why not.
};

struct Request {
  std::string method, target, body;
  // Gives a header's value, whatever the case of its name. Used only within handle().
  std::function<std::optional<std::string_view>(std::string_view name)> header;
  std::function<bool()> abandoned = nullptr;  // As in CallOptions.
  // More may follow at once, so no worker starts until Service::flush().
  bool corked = false;
  // The request came to a loopback address, so its Host header must not name another machine.
  bool loopback = false;
};

struct Response {
  int status = 200;
  std::string body;
  std::optional<size_t> json_length = std::nullopt;  // Set if tensors follow the JSON.
  std::string_view content_type = "application/json";
  std::string_view content_encoding = {};
  std::string request_id = {};
  std::string allowed_origin = {};  // If set, the response has CORS headers for this origin.

  // All but Content-Length.
  JITNEY_API void for_each_header(
      const std::function<void(std::string_view name, std::string_view value)>& visit) const;
};

// Called once for each request, from any thread. Must not throw.
using Reply = std::function<void(Response)>;

// Models by name and version, and the workers that they share. Every member is thread-safe.
class JITNEY_API Service {
 public:
  // Throws Error.
  explicit Service(const ServerOptions& options = {});
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  // Warms the model up, and then swaps it in for any of that name and version. Requests and
  // sequences under way finish on the old one. Throws Error, and then nothing has changed.
  Deployed deploy(const std::string& name, const Model& model, const Deployment& deployment = {});
  // Without a version, all of them.
  void retire(const std::string& name, std::optional<int64_t> version = std::nullopt);
  // Why a model's file is not served, for the repository's index. Clients read it, so absolute
  // paths are cut down to their last component. Pass std::nullopt to clear it.
  void set_problem(const std::string& name, std::optional<std::string> problem);

  void handle(Request request, Reply reply) const;
  void flush() const;
  // For a gateway that forwards requests to other services. Gives the response to a request that
  // goes no further: a CORS preflight, or one that is refused for its Origin, Host or API key.
  [[nodiscard]] std::optional<Response> screen(const Request& request) const;

  // A line in the log's format.
  void log(std::string_view level, std::string_view message, std::string_view model = {}) const;

  // Only the readiness routes change.
  void set_ready(bool ready);
  // Turns readiness off, refuses new requests, and returns when the others are answered.
  void stop();

  [[nodiscard]] const ServerOptions& options() const;
  // What each worker has while all are busy.
  [[nodiscard]] int threads_per_worker() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney
