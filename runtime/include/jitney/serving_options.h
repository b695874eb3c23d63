// The settings of batchers and servers. Python takes its defaults from here.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jitney/signature.h"

namespace jitney {

enum class Batching : uint8_t {
  automatic,  // Batch if a check finds that no row's result depends on other rows.
  always,     // The caller guarantees that rows are independent.
  never,
};

// How one model's requests wait and run.
struct QueueOptions {
  Batching batching = Batching::automatic;
  // The most rows in a batch. A request is never split: a larger one runs by itself.
  int64_t max_batch_size = 64;
  // The most requests that may wait. Further ones are refused.
  size_t max_requests = 1024;
  // How long a request may wait in the queue, unless the request sets its own timeout.
  std::chrono::microseconds timeout = std::chrono::seconds(60);
  // For a stateful model: the most open sequences, and how long one may be idle and keep its state.
  size_t max_sequences = 1024;
  std::chrono::microseconds sequence_idle = std::chrono::seconds(60);
  // A call that runs for longer is stopped, and fails with TimedOut.
  std::chrono::microseconds run_timeout = std::chrono::seconds(60);
  // As in Triton's queue policy: whether a request may set its own timeout, and whether one whose
  // timeout has passed goes to the back of the queue, and is not refused.
  bool allow_timeout_override = true;
  bool delay_on_timeout = false;
};

struct CallOptions {
  std::optional<std::chrono::microseconds> timeout = std::nullopt;
  // Priority 1 runs first. Requests without a priority run last.
  std::optional<uint64_t> priority = std::nullopt;
  // Requests with the same sequence id share a state, and run in order. A request without an id
  // starts from the saved state.
  std::optional<std::string> sequence = std::nullopt;
  bool sequence_start = false, sequence_end = false;
  // Polled from any thread while the request waits or runs. Return true to end the request.
  std::function<bool()> abandoned = nullptr;
};

enum class LogFormat : uint8_t { text, json };
// Which requests get a log line. `failures` logs nothing that a client sent. `all` also logs error
// messages, which may quote the request.
enum class RequestLog : uint8_t { none, failures, all };

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // Pass 0 for any free port.
  // The number of batches that run at once; they share the thread budget equally. By default there
  // is one worker for every four threads, and at least two, and a lone request gets the whole
  // budget.
  std::optional<int> workers;
  // Requests that would exceed either limit get 503. The count is for each model. The bytes are one
  // budget for the bodies, decoded inputs and unsent replies of all models.
  size_t max_queue_requests = QueueOptions().max_requests;
  size_t max_queue_bytes = size_t{1} << 30;
  size_t max_body_bytes = size_t{64} << 20;  // Applies both before and after decompression.
  // The time allowed for reading a request or writing a response. Idle connections close after it
  // too.
  std::chrono::milliseconds io_timeout{60'000};

  size_t max_tensor_bytes = size_t{256} << 20;  // For all the tensors of one request.
  int max_json_depth = 32;
  size_t max_connections = 10'000;
  // After this long, stop() ends the requests that are still arriving, waiting or running.
  std::chrono::milliseconds shutdown_timeout{30'000};
  // If set, every route but the health checks needs `Authorization: Bearer KEY` or `X-API-Key:
  // KEY`. The default is the environment variable JITNEY_API_KEY. An empty key is an error.
  std::optional<std::string> api_key = std::nullopt;
  // The origins whose web pages may call the server, such as "https://app.example.com", or "*".
  // A server on loopback also accepts their hosts as the Host header, and an entry may be a bare
  // host for that purpose. Any other Origin or Host gets 403.
  std::vector<std::string> allow_origins = {};
  RequestLog request_log = RequestLog::none;  // The log goes to stderr.
  LogFormat log_format = LogFormat::text;

  // Turns an uploaded image file into a model's only input. This callback and the next run outside
  // the inference and I/O threads, and throw InputError to refuse a request. It calls
  // `reserve` with the memory that decoding will take, and lets that function's exceptions pass.
  std::function<at::Tensor(std::string_view bytes, const ValueSpec& input,
                           const std::function<void(size_t bytes)>& reserve)>
      decode_image = nullptr;
  // Loads or unloads a model by name. If unset, clients cannot do either.
  std::function<void(const std::string& name, bool load)> control = nullptr;
  // Deploys a model that Service::set_on_demand() has named, or sets its problem. An exception
  // becomes the reply to the requests that wait for it.
  std::function<void(const std::string& name)> load_on_demand = nullptr;
  // Registers a TorchServe archive if `name` is empty, and otherwise scales that model. Takes the
  // request's parameters, and returns the reply's status line. It needs `control` too.
  std::function<std::string(const std::string& name,
                            const std::map<std::string, std::string>& parameters)>
      register_archive = nullptr;

  // More ports, each with only those routes of TorchServe's. The main port has all routes.
  std::optional<int> inference_port = std::nullopt, management_port = std::nullopt,
                     metrics_port = std::nullopt;
};

struct Deployment {
  int64_t version = 1;
  QueueOptions queue = {};
  // The JSON that the config route returns. What it leaves out is derived from the signature.
  std::optional<std::string> config = std::nullopt;
  std::string sha256 = {};  // Of the model's files, for the repository index.
};

struct Deployed {
  bool batches;
  std::string reason;  // Why requests are merged into batches, or why they are not.
};

}  // namespace jitney
