// Loads a model together with the library of its custom operator, and runs its stored example.
#include <jitney/jitney.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_model MODEL.pt LIBRARY.so\n";
    return 2;
  }
  try {
    jitney::LoadOptions options;
    options.op_libraries = {argv[2]};
    const auto model = jitney::Model::load(argv[1], options);
    for (const auto& [name, value] : model.infer(model.example())) {
      std::cout << name << " sums to " << value.toTensor().sum().item<double>() << '\n';
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
