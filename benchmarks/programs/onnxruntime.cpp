// A file that ends in .ort has been optimized already.
#include <onnxruntime_cxx_api.h>

#include <string_view>

#include "timing.h"

int main(int argc, char** argv) {
  make_input(argc, argv);
  static Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  if (std::string_view(argv[1]).ends_with(".ort"))
    options.SetGraphOptimizationLevel(ORT_DISABLE_ALL);
  static Ort::Session session(environment, argv[1], options);
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
  const auto sizes = session.GetOutputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  static auto x = Ort::Value::CreateTensor(memory, input, elements, shape, rank);
  static auto y =
      Ort::Value::CreateTensor(memory, output, kMostOutputs, sizes.data(), sizes.size());
  static const Ort::RunOptions run;
  static const char* names[] = {"x", "y"};
  time_calls([] { session.Run(run, names, &x, 1, names + 1, &y, 1); }, atoi(argv[2]));
}
