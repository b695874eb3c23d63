// Reads a strip of digits with the model that `make demo` saves, or with its export to ONNX.
// No Python is involved.
#include <ATen/ops/empty.h>
#include <jitney/jitney.h>

#include <fstream>
#include <iostream>

namespace {

// A binary PPM file without comments, as RGB uint8 [1, 3, height, width].
at::Tensor read_ppm(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int width = 0;
  int height = 0;
  int white = 0;
  file >> magic >> width >> height >> white;
  if (magic != "P6" || white != 255 || width < 1 || height < 1) {
    throw std::runtime_error("cannot read " + path + " as an 8-bit binary PPM file");
  }
  const at::Tensor pixels = at::empty({1, height, width, 3}, at::kByte);
  if (!file.ignore().read(static_cast<char*>(pixels.data_ptr()), pixels.numel())) {
    throw std::runtime_error(path + " is truncated");
  }
  return pixels.permute({0, 3, 1, 2});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: read_digits MODEL IMAGE.ppm\n";
    return 2;
  }
  try {
    const auto model = jitney::Model::load(argv[1]);
    const at::Tensor digits = model.run({read_ppm(argv[2])}).front()[0];
    for (int64_t i = 0; i < digits.size(0); ++i) std::cout << digits[i].item<int64_t>();
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
