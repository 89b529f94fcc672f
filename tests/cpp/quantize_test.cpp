// Quantized tensors through the public API, on the GPU if there is one, and the compilation of their kernels.

#include "gemmsmith/quantize.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/arithmetic.hpp"
#include "cuda/quantize.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/tile_cast.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/scales.hpp"
#include "refusal.hpp"
#include "tensors.hpp"

namespace gemmsmith {
namespace {

TEST(Quantize, RowsComeBackAndTranspose) {
  const Floats elements = {127, -3, 0, 2, -254, 10};
  const Tensor values({2, 3}, DType::int8, default_device()), scales({2, 1}, DType::float32, default_device());
  const Quantized rows{values, scales};
  quantize(tensor(elements, {2, 3}), rows);
  EXPECT_EQ(scales.to_floats(), (Floats{1, 2}));
  EXPECT_EQ(real_values(rows), elements);
  EXPECT_EQ(real_values(rows.transposed()), (Floats{127, 2, -3, -254, 0, 10}));
}

TEST(Quantize, GivenScalesAndZeroPointsRoundToEvenAndSaturate) {
  const Tensor values({1, 4}, DType::int8, default_device()), scales = tensor({2}, {1});
  const Tensor zero_point = tensor({1}, {1}, DType::int32);
  const Quantized out{values, scales, {}, zero_point};
  quantize(tensor({1, 3, 0x1p100F, -1000}, {1, 4}), out, Scaling::given);
  EXPECT_EQ(values.to_floats(), (Floats{1, 3, 127, -128}));
  EXPECT_EQ(real_values(out.transposed()), (Floats{0, 4, 252, -258}));
}

TEST(Quantize, ScalesOfRowBlocksHaveAdjacentRows) {
  const ScaleLayout layout = scale_layout({2, 5, 300}, Block{1, 128});
  EXPECT_EQ(layout.shape, (Dims{2, 5, 3}));
  EXPECT_EQ(layout.strides, (Dims{15, 1, 5}));
  EXPECT_EQ(parse_format(to_string(Format::float8_e5m2)), Format::float8_e5m2);
}

TEST(Quantize, Refusals) {
  const Tensor x({2, 4}, DType::float32), values({2, 4}, DType::int8), scales({2, 1}, DType::float32);
  const Tensor narrow({2, 1}, DType::float16), one({1}, DType::int32);
  EXPECT_REFUSED(quantize(values, {values, scales}), "quantize: 'x' is int8");
  EXPECT_REFUSED(quantize(x, {values.view().transposed(), scales}), "'out' is (4, 2)");
  EXPECT_REFUSED(quantize(x, {values, narrow}), "'out.scales' is float16");
  EXPECT_REFUSED(quantize(x, {values, scales, Block{1, 2}}), "need (2, 2)");
  EXPECT_REFUSED(quantize(x, {values, scales, {}, one}), "'out.zero_point' is (1,)");
  EXPECT_REFUSED(quantize(x, {values, x}), "'out.scales' shares memory with 'x'");
  EXPECT_REFUSED(dequantize({values, scales}, scales), "dequantize: 'out' is (2, 1)");
  EXPECT_REFUSED(parse_format("int3"), "is not a format");
}

TEST(Quantize, ALayerMultipliesInEightBits) {
  const Tensor w_in = tensor(Floats(2UL * 16 * 32, 1), {2, 16, 32}, DType::float8_e4m3fn);
  const Tensor w_out = tensor(Floats(2UL * 32 * 16, 1), {2, 32, 16}, DType::float8_e4m3fn);
  const Tensor scales = tensor({1, 2}, {2, 1, 1}), x = tensor(Floats(16, 7), {16});
  const Tensor ids = tensor({0, 1}, {2}, DType::int32), weights = tensor({1, 0.25}, {2});
  const Tensor y({16}, DType::bfloat16, default_device());
  moe({x, {ids, weights}, Quantized{w_in, scales}, Quantized{w_out, scales}, y},
      {.activation = "relu", .quantize_activations = Format::float8_e4m3fn});
  EXPECT_EQ(y.to_floats(), Floats(16, 2 * 7 * 16 * 32));
}

TEST(Quantize, MxScalesRoundUpAndElementsToEven) {
  Floats elements(3UL * 34, 0);
  std::ranges::copy(Floats{12, 0.5, 1.5, 2.5, -3.5, 5, 7, 10}, elements.begin());
  elements[33] = -6.5;
  elements[68] = INFINITY;
  const Tensor values({3, 17}, DType::float4_e2m1fn_x2, default_device()),
      scales({3, 2}, DType::uint8, default_device());
  const Quantized out = Quantized::mx(Format::mxfp4, values, scales);
  quantize(tensor(elements, {3, 34}), out);
  EXPECT_EQ(scales.to_floats(), (Floats{128, 128, 0, 0, 255, 0}));
  const Tensor real({3, 34}, DType::float32, default_device());
  dequantize(out.transposed(), real.view().transposed());
  const Floats back = real.to_floats();
  EXPECT_EQ(Floats(back.begin(), back.begin() + 9), (Floats{12, 0, 2, 2, -4, 4, 8, 8, 0}));
  EXPECT_EQ(back[33], -6);
  EXPECT_TRUE(std::isnan(back[99]) && back[100] == 0);
  EXPECT_REFUSED(quantize(tensor(elements, {3, 34}), out, Scaling::given), "those of mxfp4 are always found");
  EXPECT_REFUSED(quantize(tensor(Floats(99), {3, 33}), out), "must be even");
  EXPECT_REFUSED(quantize(tensor(Floats(51), {3, 17}), out), "must be even");
}

TEST(Pack, LinesStartAligned) {
  const Quantized weight =
      Quantized::mx(Format::mxfp4, {nullptr, DType::uint8, {2, 3, 90, 16}}, {nullptr, DType::uint8, {2, 3, 90}})
          .transposed();
  const PackedLayout layout = packed_layout(weight);
  EXPECT_EQ(layout.values.strides, (Dims{3L * 1536, 1, 1536}));
  EXPECT_EQ(layout.values.bytes, 6U * 1536);
  EXPECT_EQ(layout.scales.value_or(layout.values).strides, (Dims{90L * 16, 16, 1}));
  EXPECT_EQ(packed_layout(TensorView(nullptr, DType::bfloat16, {65, 2})).values.strides, (Dims{1, 128}));
}

TEST(Pack, KeepsEveryBitAndLeavesGapsUntouched) {
  // As bfloat16 these are NaNs of both kinds, in (2, 3, 4).
  Floats bytes;
  for (int i = 0; i < 24; ++i)
    bytes.insert(bytes.end(), {static_cast<float>(129 + 5 * i), i % 2 == 0 ? 127.0F : 255.0F});
  const Tensor source = tensor(bytes, {48}, DType::uint8);
  const TensorView rows(source.view().data, DType::bfloat16, {2, 3, 4}, default_device());
  for (const TensorView& b : {rows, rows.transposed()}) {
    const PackedTensor layout = packed_layout(b).values;
    Floats expected(layout.bytes, 7);
    const Tensor memory = tensor(expected, {std::ssize(expected)}, DType::uint8);
    pack(b, layout.at(memory.view().data, default_device()));
    for (std::int64_t i = 0; i < 24; ++i)
      std::copy_n(&bytes[2 * offset_of(i, b.shape, b.strides)], 2,
                  &expected[2 * offset_of(i, b.shape, layout.strides)]);
    EXPECT_EQ(memory.to_floats(), expected);
  }
}

TEST(Pack, WidensScalesAndRefusesAnotherOperand) {
  const Quantized b{tensor({1, 2, 3, 4}, {2, 2}, DType::int8), tensor({2, 4}, {2}), {}, tensor({1}, {}, DType::int64)};
  const Quantized out{tensor({0, 0, 0, 0}, {2, 2}, DType::int8).view().transposed(),
                      tensor({0, 0}, {2}, DType::float32),
                      {},
                      tensor({0}, {}, DType::int64)};
  pack(b, out);
  EXPECT_EQ(real_values(out), (Floats{0, 4, 4, 12}));
  EXPECT_REFUSED(pack(b, {out.values, out.scales}), "whether it has a zero_point");
  EXPECT_REFUSED(pack(b, {out.values, b.scales, {}, out.zero_point}), "'out.scales' is bfloat16");
  EXPECT_REFUSED(pack(b.values, b.values), "'out' shares memory with 'b'");
}

TEST(Quantize, CastKernelsCompileWithoutSpills) {
  if (!cuda::nvrtc().failure.empty()) GTEST_SKIP() << cuda::nvrtc().failure;
  using enum device::CastScaling;
  using enum DType;
  for (const auto& [kernel, target] :
       {std::pair(cuda::CastKernel{bfloat16, float8_e4m3fn, of_lines, 3, true, false}, "sm_90"),
        std::pair(cuda::CastKernel{bfloat16, float8_e4m3fn, of_tiles, 3, true, true}, "sm_90"),
        std::pair(cuda::CastKernel{float32, float8_e4m3fn, of_tiles, 3, true, true, true}, "sm_90"),
        std::pair(cuda::CastKernel{bfloat16, float8_e4m3fn, measure, 3, true, false}, "sm_90"),
        std::pair(cuda::CastKernel{float16, float8_e4m3fn, measure, 1, false, false}, "sm_80"),
        std::pair(cuda::CastKernel{bfloat16, float8_e5m2, given, 3, true, false}, "sm_90"),
        std::pair(cuda::CastKernel{float16, float8_e4m3fn, given, 2, false, false}, "sm_80")}) {
    const std::string& log = cuda::Kernel::get(kernel.source(), cuda::typical_target(target)).cubin(true)->log;
    EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << log;
  }
}

TEST(Quantize, KernelsCompileWithoutSpills) {
  if (!cuda::nvrtc().failure.empty()) GTEST_SKIP() << cuda::nvrtc().failure;
  struct Case {
    std::string_view why;
    Block block;
    std::size_t launches = 1;
    DType source = DType::bfloat16, values = DType::float8_e4m3fn;
    bool changes_major = false;
    DType scales = DType::float32;
  };
  const Case cases[] = {
      {"activations", {1, 128}},
      {"weights", {128, 128}, 1, DType::float16, DType::float8_e5m2},
      {"the operand of a weight's gradient", {128, 1}, 1, DType::bfloat16, DType::float8_e4m3fn, true},
      {"the longest rows, with zero points", {1, -1}, 1, DType::float32, DType::int8},
      {"a whole tensor", {-1, -1}, 2},
      {"MXFP8", {1, 32}, 1, DType::bfloat16, DType::float8_e4m3fn, false, DType::float8_e8m0fnu},
      {"MXFP4", {1, 32}, 1, DType::bfloat16, DType::float4_e2m1fn_x2, false, DType::float8_e8m0fnu},
      {"MXFP4 down the source", {32, 1}, 1, DType::float32, DType::float4_e2m1fn_x2, true, DType::float8_e8m0fnu},
  };
  const Dims shape = {32'768, 32'768};
  for (const Case& c : cases) {
    SCOPED_TRACE(c.why);
    const auto matrix = [&](DType dtype, const Dims& sizes, const std::optional<Block>& block = {}) {
      return problem::scales_matrix({nullptr, dtype, sizes}, 0, shape, block, {});
    };
    const Dims counts = scale_layout(shape, c.block).shape;
    problem::Matrix values = matrix(c.values, shape);
    if (values.is_packed()) values.blocks.columns = 2;
    problem::Quantization quantization{
        {}, matrix(c.source, shape), c.changes_major ? values.transposed() : values, matrix(c.scales, counts, c.block)};
    if (c.values == DType::int8) quantization.zero_points = matrix(DType::int32, counts, c.block);
    const Explanation explanation = cuda::explain(quantization, {}, cuda::typical_target("sm_90"));
    EXPECT_EQ(explanation.steps.size(), c.launches);
    EXPECT_EQ(explanation.workspace_bytes == 0, c.launches == 1);
    for (const Explanation::Step& step : explanation.steps) {
      EXPECT_NE(step.compiler_log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos)
          << step.compiler_log;
    }
  }
}

}  // namespace
}  // namespace gemmsmith
