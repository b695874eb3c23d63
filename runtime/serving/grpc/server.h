// The Open Inference Protocol over gRPC, on a thread of its own.
#pragma once

#include "jitney/service.h"

namespace jitney::grpc {

// Called on one thread, in the order of the requests. It may wait for a lock, as Python does.
using Forward = std::function<void(Request, Reply)>;

struct Handlers {
  // Answers the calls other than inference and health. The request's target is the call's name,
  // such as "ModelConfig", and both bodies are protobuf messages. Status 501 means an unknown call.
  Forward management;
  // If set, it receives the HTTP requests for inference and readiness in place of the service.
  Forward gateway = nullptr;
};

class JITNEY_API Server {
 public:
  // Listens on the service's host, within its limits and its memory budget. Throws Error.
  Server(std::shared_ptr<Service> service, int port, Handlers handlers);
  ~Server();

  [[nodiscard]] int port() const;
  // As in http::Listener.
  void close();
  void wait();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace jitney::grpc
