#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/jit/serialization/import.h>

#include "timing.h"

int main(int argc, char** argv) {
  make_input(argc, argv);
  at::set_num_threads(1);
  const c10::InferenceMode inference;
  static torch::jit::Module module = torch::jit::load(argv[1]);
  static const at::Tensor x = at::from_blob(input, at::IntArrayRef(shape, rank));
  time_calls([] { output[0] = *module.forward({x}).toTensor().const_data_ptr<float>(); },
             atoi(argv[2]));
}
