// Runs an ONNX file in ONNX Runtime, as a Program.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "jitney/program.h"
#include "runtime/backends/onnx/c_api.h"

namespace jitney::onnx {

// `device` is "cpu", "cuda" or "cuda:N". Throws LoadError.
std::unique_ptr<Program> open(const std::filesystem::path& path, const std::string& device,
                              int threads);

// Until close(), calls of ONNX models on this thread fail once the time is up. The exporter needs
// this, since a loop that ends in torch may never end in the exported graph.
class JITNEY_API TimeLimit {
 public:
  explicit TimeLimit(std::chrono::duration<double> limit);
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;
  ~TimeLimit() { close(); }

  void close();
  [[nodiscard]] bool expired() const { return expired_; }

 private:
  std::shared_ptr<OrtRunOptions> options_;
  std::atomic<bool> expired_ = false;
  std::jthread timer_;
};

// Until close(), ONNX models that this thread loads record a profile of their calls.
class JITNEY_API Profiler {
 public:
  // The profiles are written in `folder`.
  explicit Profiler(const std::filesystem::path& folder);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler() { close(); }

  void close();
  [[nodiscard]] bool has_model() const { return latest_ != nullptr; }
  // Ends the profile of the model that was loaded last, and returns the path of its JSON file.
  std::filesystem::path finish();

 private:
  friend class Session;
  std::filesystem::path prefix_;
  std::shared_ptr<OrtSession> latest_;
};

}  // namespace jitney::onnx
