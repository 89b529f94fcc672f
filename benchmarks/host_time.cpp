// Prints the host's microseconds for each call of the suites host-wide and host-autograd, made from C++.
// Each call makes its `Work` anew, and runs it on outputs and a workspace that exist already.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <vector>

#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith {
namespace {

constexpr std::int64_t rows = 16, width = 1024;

Tensor zeros(const Dims& shape, DType dtype = DType::bfloat16) {
  std::size_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return Tensor::from_floats(std::vector(count, 0.0F), shape, dtype, default_device());
}

void print_time(const char* name, const std::function<void()>& call) {
  constexpr int calls = 100, rounds = 15;
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    synchronize(default_device());
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
                    calls);
  }
  std::ranges::sort(times);
  std::printf("%s\t%f\n", name, times[rounds / 2]);
}

void time_recipe(const std::string& name, const char* text, const Bundle& arguments) {
  static const Tensor memory({1 << 24}, DType::int8, default_device());
  const std::span workspace(static_cast<std::byte*>(memory.view().data), 1 << 24);
  const Recipe recipe(text);
  const Tensors results = Work(recipe, arguments).run();
  print_time(name.c_str(), [&] { Work(recipe, arguments, results).run(workspace, nullptr); });
  if (recipe.wanted().empty()) return;
  const Tensors cotangents = {zeros({rows, width})};
  const Tensors gradients = Work(recipe, arguments).backward(results, cotangents).run();
  print_time((name + " and backward").c_str(), [&] {
    const Work forward(recipe, arguments, results);
    forward.run(workspace, nullptr);
    forward.backward(results, cotangents, gradients).run(workspace, nullptr);
  });
}

}  // namespace
}  // namespace gemmsmith

int main() try {
  using namespace gemmsmith;
  const Tensor x = zeros({rows, width}), w = zeros({width, width}), bias = zeros({width});
  const Tensor gate = zeros({width, width}), down = zeros({width, width});
  const Quantized narrow{zeros({width, width}, DType::float8_e4m3fn).view().transposed(),
                         zeros({1, width}, DType::float32)};
  time_recipe("matmul", "matmul", {x, w.view().transposed()});
  time_recipe("matmul on an fp8 weight", "matmul", {x, narrow});
  time_recipe("fused bias, GELU and residual", "product epilogue=gelu(acc + bias) + residual",
              {x, w.view().transposed(), bias, x});
  time_recipe("Linear", "linear", {x, w, bias});
  time_recipe("MLP", "mlp", {x, gate, w, down});
  time_recipe("Linear, forward", "linear wanted=111", {x, w, bias});
  time_recipe("MLP, forward", "mlp wanted=1111", {x, gate, w, down});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
