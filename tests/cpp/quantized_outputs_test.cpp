// `quantize` and 8-bit casts in epilogues, on the CPU.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/number_formats.hpp"
#include "epilogue/gradient.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

using Floats = std::vector<float>;

/// The outputs of a product of no depth, to which the first input adds the matrix `x`.
struct Evaluation {
  Epilogue epilogue;
  Arguments arguments;
  std::vector<Tensor> outputs;

  Evaluation(const char* text, const Floats& x, std::int64_t rows, const std::vector<Input>& more = {})
      : epilogue(Epilogue::parse(text)) {
    const std::int64_t columns = std::ssize(x) / rows;
    arguments = {Tensor({rows, 0}, DType::bfloat16),
                 Tensor({0, columns}, DType::bfloat16),
                 {Tensor::from_floats(x, {rows, columns}, DType::float32)}};
    arguments.inputs.insert(arguments.inputs.end(), more.begin(), more.end());
    for (const OutputSpec& spec : infer_outputs(epilogue, arguments)) {
      arguments.outputs.push_back(outputs.emplace_back(spec.shape, spec.dtype));
    }
    fused(epilogue, arguments);
  }
  Floats operator[](int output) const { return outputs[output].to_floats(); }
};

Floats ramp(int count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), -100.0F);
  return values;
}

TEST(QuantizedOutputs, TextReadsBack) {
  const char* text =
      "version 1\ninputs s\nreturn quantize(relu(acc), float8_e4m3fn, block=(1, 128), power_of_two=True), "
      "quantize(acc, int8, block=(1, -1), symmetric=False), quantize(acc, float8_e5m2, scale=s), "
      "quantize(acc, int8, scale=0.5)\n";
  const Epilogue epilogue = Epilogue::parse(text);
  EXPECT_EQ(epilogue.text(), text);
  EXPECT_EQ(epilogue.output_count(), 7);
  const std::vector<QuantizedOutput>& found = epilogue.quantized_outputs();
  ASSERT_EQ(found.size(), 4);
  EXPECT_EQ(found[0].block, (Block{1, 128}));
  EXPECT_EQ(found[1].zero_point, 4);
  EXPECT_EQ(found[2].scale_input, 0);
  EXPECT_EQ(found[3].scale_constant, 0.5F);
  EXPECT_EQ(Epilogue({}, quantize(acc(), Format::int8)).text(), Epilogue::parse("quantize(acc, 'int8', None)").text());
  for (const char* named : {"q = quantize(acc, e4m3); q, q", "quantize(-abs(-abs(-acc)), e4m3), acc"}) {
    const std::string canonical = Epilogue::parse(named).text();
    EXPECT_EQ(Epilogue::parse(canonical).text(), canonical);
  }
}

TEST(QuantizedOutputs, MisuseIsRefused) {
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, int8)[0]"), "Return all 2");
  EXPECT_REFUSED(Epilogue::parse("q, s = quantize(acc, int8); s, q"), "Return all 2");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, int8, scale=2) + 1"), "can only be an output");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, bfloat16)"), "'format' is bfloat16");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, e4m3, symmetric=False)"), "only int8");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, e4m3, scale=2 * s)"), "computed value");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, e4m3, block=128)"), "two integers");
  EXPECT_REFUSED(Evaluation("quantize(x, int8, (1, 2), s)", ramp(8), 2, {Tensor({2, 4}, DType::float32)}),
                 "need (2, 2)");
  Evaluation call("quantize(x, int8)", ramp(8), 2);
  call.arguments.outputs[1] = Tensor({}, DType::float16);
  EXPECT_REFUSED(fused(call.epilogue, call.arguments), "the scales of its quantize are float32");
}

TEST(QuantizedOutputs, CastsRoundAndSaturate) {
  const Evaluation call("cast(x, int8), cast(x, e4m3), cast(cast(x, int32), int8), cast(cast(x, e5m2) + 1, fp32)",
                        {2.5, -1000, INFINITY, 19}, 1);
  EXPECT_EQ(call[0], (Floats{2, -128, 127, 19}));
  EXPECT_EQ(call[1], (Floats{2.5, -448, 448, 20}));
  EXPECT_EQ(call[2], (Floats{2, -128, 127, 19}));
  EXPECT_EQ(call[3], (Floats{3.5, -1023, 57345, 21}));
}

TEST(QuantizedOutputs, StochasticRoundingToFloat8IsUnbiased) {
  constexpr int count = 40'000;
  for (const float value : {1.1F, -0x1p-18F * 5, 0x1p-10F * 3}) {
    const Evaluation call("cast(x, e4m3, stochastic, 1), cast(x, e5m2, stochastic, 2)", Floats(count, value), 200);
    for (int output = 0; output < 2; ++output) {
      const Floats found = call[output];
      const auto [least, most] = std::ranges::minmax(found);
      // Five standard deviations, at the most that they can be.
      EXPECT_NEAR(std::accumulate(found.begin(), found.end(), 0.0) / count, value, (most - least) / 80);
    }
  }
}

TEST(QuantizedOutputs, ScalesAreFoundPerBlock) {
  constexpr int columns = 200;
  const Floats x = ramp(3 * columns);
  const Evaluation call("quantize(join_halves(*halves(x)), e4m3, block=(1, 128))", x, 3);
  EXPECT_EQ(infer_outputs(call.epilogue, call.arguments)[1].strides, (Dims{1, 3}));
  const Floats values = call[0], scales = call[1];
  for (int i = 0; i < std::ssize(x); ++i) {
    const int block = i % columns / 128, first = i - i % columns % 128, last = first + (block == 0 ? 127 : 71);
    const float scale = std::max(std::abs(x[first]), std::abs(x[last])) / 448;
    ASSERT_EQ(scales[i / columns * 2 + block], scale);
    ASSERT_EQ(values[i], from_float8_e4m3fn(to_float8_e4m3fn(x[i] * (1 / scale))));
  }
}

TEST(QuantizedOutputs, GivenScalesApplyPerBlock) {
  const Tensor scales = Tensor::from_floats(Floats{1, 2}, {1, 2}, DType::bfloat16);
  const Evaluation call("quantize(join_pairs(*pairs(x)), int8, (2, 3), s), quantize(x, e4m3, scale=4)", Floats(8, 10),
                        2, {scales});
  EXPECT_EQ(call[0], (Floats{10, 10, 10, 5, 10, 10, 10, 5}));
  EXPECT_EQ(call[1], Floats(8, 2.5));
}

TEST(QuantizedOutputs, OnlyAlignedRunsOf128AreOfferedToATile) {
  const auto validated = [](const char* text, std::int64_t n) {
    const Epilogue epilogue = Epilogue::parse(text);
    Arguments arguments{TensorView(nullptr, DType::bfloat16, {2, 8, 64}),
                        TensorView(nullptr, DType::bfloat16, {64, n})};
    for (const OutputSpec& spec : infer_outputs(epilogue, arguments))
      arguments.outputs.emplace_back(nullptr, spec.dtype, spec.shape);
    return Problem(epilogue, arguments).validated();
  };
  const char* joined = "quantize(join_halves(acc, -acc), e4m3, (1, 128))";
  const problem::Validated fits = validated(joined, 256);
  EXPECT_EQ(fits.task.quantizations.size(), 1);
  const problem::Task in_tile = fits.in_tile.value_or(fits.task);
  EXPECT_TRUE(in_tile.quantizations.empty());
  EXPECT_EQ(in_tile.product.workspace_bytes, 0);
  EXPECT_EQ(in_tile.product.output_scales.at(1).offset, 2 * sizeof(float));
  EXPECT_FALSE(validated(joined, 200).in_tile);
  EXPECT_FALSE(validated("quantize(join_pairs(acc, -acc), e4m3, (1, 128))", 256).in_tile);
  EXPECT_FALSE(validated("quantize(acc, int8, (1, 128), symmetric=False)", 256).in_tile);

  const problem::Validated mx = validated("quantize(join_halves(acc, -acc), mxfp8)", 96);
  const problem::Product product = mx.in_tile.value_or(mx.task).product;
  EXPECT_EQ(product.output_scales.at(1).offset, 3);
  EXPECT_EQ(product.epilogue.stores.at(1).quantizing.value_or(epilogue::Quantizing()).columns, 32);
  EXPECT_FALSE(validated("quantize(acc, mxfp4)", 256).in_tile);
}

TEST(QuantizedOutputs, MxFormats) {
  Floats x(68, 0);
  x[0] = 12, x[1] = -3, x[32] = 0.875, x[67] = 1;
  const Evaluation call("quantize(x, mxfp4), quantize(x, mxfp8, (1, 32))", x, 2);
  EXPECT_EQ(call.epilogue.text(), "version 1\ninputs x\nreturn quantize(x, mxfp4), quantize(x, mxfp8)\n");
  EXPECT_EQ(call.outputs[0].view().shape, (Dims{2, 17}));
  Floats expected(68, 0);
  expected[0] = 6, expected[1] = -1.5, expected[32] = 4, expected[67] = 4;
  EXPECT_EQ(call[0], expected);
  EXPECT_EQ(call[1], (Floats{2, 0.25, 0x1p-127F, 0.25}));
  expected[0] = 384, expected[1] = -96, expected[32] = 448, expected[67] = 256;
  EXPECT_EQ(call[2], expected);
  EXPECT_EQ(call[3], (Floats{0x1p-5F, 0x1p-9F, 0x1p-127F, 0x1p-8F}));
  EXPECT_REFUSED(Evaluation("quantize(x, mxfp4)", ramp(6), 2), "must be even");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, mxfp8, scale=2)"), "finds its own scales");
  EXPECT_REFUSED(Epilogue::parse("quantize(acc, mxfp8, (1, 128))"), "blocks of (1, 32)");
}

TEST(QuantizedOutputs, TheyHaveNoDerivative) {
  const Epilogue epilogue = Epilogue::parse("quantize(gelu(acc), e4m3), acc + bias");
  const epilogue::GradientRequest request{8, 2, {{8}}, {true, true}, {false, false, true}, {true, true, true}};
  const epilogue::Gradient gradient = epilogue::differentiate(epilogue, request);
  EXPECT_FALSE(gradient.saved);
  EXPECT_EQ(gradient.gradients[0].cotangent, 2);
}

}  // namespace
}  // namespace gemmsmith
