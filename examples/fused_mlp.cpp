// A transformer's MLP layer, y = x + gelu(x·W1ᵀ + b1)·W2ᵀ + b2, as two products with nothing between them.
// It runs on the GPU if there is one, checks a few rows against a float64 loop, and prints its speed.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <random>
#include <vector>

#include "gemmsmith/gemmsmith.hpp"

namespace gs = gemmsmith;

namespace {

constexpr gs::DType dtype = gs::DType::bfloat16;

struct Layer {
  std::int64_t tokens, width, hidden;
  gs::Tensor x, w1, b1, w2, b2;
};

gs::Tensor random_tensor(const gs::Dims& shape, double bound, gs::Device device, std::minstd_rand& engine) {
  std::size_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  std::uniform_real_distribution<float> uniform(static_cast<float>(-bound), static_cast<float>(bound));
  std::vector<float> values(count);
  for (float& value : values) value = uniform(engine);
  return gs::Tensor::from_floats(values, shape, dtype, device);
}

/// Weights are (outputs, inputs), as a linear layer stores them.
Layer random_layer(std::int64_t tokens, std::int64_t width, std::int64_t hidden, gs::Device device) {
  std::minstd_rand engine(1);  // Every run prints the same error.
  return {.tokens = tokens,
          .width = width,
          .hidden = hidden,
          .x = random_tensor({tokens, width}, 1, device, engine),
          .w1 = random_tensor({hidden, width}, 3 / std::sqrt(width), device, engine),
          .b1 = random_tensor({hidden}, 1, device, engine),
          .w2 = random_tensor({width, hidden}, 3 / std::sqrt(hidden), device, engine),
          .b2 = random_tensor({width}, 1, device, engine)};
}

/// The largest error in four rows of `result`, relative to the largest value in them.
double sampled_error(const Layer& layer, const gs::Tensor& result) {
  const auto x = layer.x.to_floats(), w1 = layer.w1.to_floats(), b1 = layer.b1.to_floats();
  const auto w2 = layer.w2.to_floats(), b2 = layer.b2.to_floats(), y = result.to_floats();
  double error = 0, largest = 0;
  for (const std::int64_t row : {std::int64_t{0}, layer.tokens / 3, layer.tokens / 2, layer.tokens - 1}) {
    std::vector<double> h(layer.hidden);
    for (std::int64_t j = 0; j < layer.hidden; ++j) {
      double z = b1[j];
      for (std::int64_t k = 0; k < layer.width; ++k) z += double{x[row * layer.width + k]} * w1[j * layer.width + k];
      h[j] = z * (1 + std::erf(z / std::sqrt(2.0))) / 2;
    }
    for (std::int64_t j = 0; j < layer.width; ++j) {
      double expected = double{x[row * layer.width + j]} + b2[j];
      for (std::int64_t k = 0; k < layer.hidden; ++k) expected += h[k] * w2[j * layer.hidden + k];
      const double difference = std::abs(y[row * layer.width + j] - expected);
      if (std::isnan(difference)) return difference;
      error = std::max(error, difference);
      largest = std::max(largest, std::abs(expected));
    }
  }
  return error / largest;
}

}  // namespace

int main() try {
  const gs::Device device = gs::default_device();
  const Layer layer =
      device == gs::Device::cpu() ? random_layer(256, 768, 3072, device) : random_layer(8192, 2048, 8192, device);
  const gs::Tensor h({layer.tokens, layer.hidden}, dtype, device);
  const gs::Tensor y({layer.tokens, layer.width}, dtype, device);

  const gs::Value bias = gs::input("bias"), residual = gs::input("residual");
  const gs::Epilogue add_bias_and_residual({bias, residual}, {gs::acc() + bias + residual});
  const auto forward = [&](int /*call*/, gs::Stream stream) {
    gs::matmul(layer.x, layer.w1.view().transposed(), h, {.bias = layer.b1, .activation = "gelu"}, stream);
    gs::fused(add_bias_and_residual,
              {.a = h, .b = layer.w2.view().transposed(), .inputs = {layer.b2, layer.x}, .outputs = {y}}, {}, stream);
  };

  forward(0, nullptr);
  const double error = sampled_error(layer, y);
  // h and y are each rounded to bfloat16 once, by at most 2^-8 of their size.
  const double tolerance = 2 * std::ldexp(1.0, -8);
  const double seconds = gs::measure(device, forward);
  const double operations = 4.0 * static_cast<double>(layer.tokens * layer.width * layer.hidden);

  std::printf("fused MLP layer on %s: %lld tokens, width %lld, hidden width %lld, bfloat16\n",
              gs::to_string(device).c_str(), static_cast<long long>(layer.tokens), static_cast<long long>(layer.width),
              static_cast<long long>(layer.hidden));
  std::printf("error  %.1e of the largest value, against float64 (rounding allows %.1e)\n", error, tolerance);
  std::printf("speed  %.3f ms, %.4g TFLOP/s\n", seconds * 1e3, operations / seconds * 1e-12);
  return error <= tolerance ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
