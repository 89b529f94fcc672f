// int4, nvfp4 and nf4 through the public API, on the GPU if there is one.

#include <gtest/gtest.h>

#include <string>

#include "refusal.hpp"
#include "tensors.hpp"

namespace gemmsmith::four_bit {
namespace {

constexpr std::int64_t lines = 3, depth = 64;

Floats counting(std::int64_t count, int period, int first) {
  Floats numbers;
  for (std::int64_t i = 0; i < count; ++i) numbers.push_back(static_cast<float>((i + i / period) % period + first));
  return numbers;
}

/// (lines, depth), in groups of 32.
Quantized int4_weight() {
  return {tensor(counting(lines * depth, 16, -8), {lines, depth / 2}, DType::int4_x2),
          tensor({1, 2, 0.5, 4, 1, 0.25}, {lines, 2}), Block{1, 32},
          tensor({0, 1, -8, 7, 2, 3}, {lines, 2}, DType::int32)};
}

/// Memory for `b` as `packed_layout` says, in the order that is asked for.
Quantized room_for(const Quantized& b, bool fragment_order) {
  const auto allocated = [](const PackedTensor& layout) {
    TensorView view = Tensor({static_cast<std::int64_t>(layout.bytes)}, DType::uint8, default_device());
    view.dtype = layout.dtype, view.shape = layout.shape, view.strides = layout.strides;
    return view;
  };
  const PackedLayout layout = packed_layout(b);
  return {allocated(layout.values),
          allocated(layout.scales.value()),
          b.block,
          allocated(layout.zero_point.value()),
          {},
          fragment_order};
}

TEST(FourBit, PackingKeepsTheValuesFromEitherOrderToEither) {
  const Quantized b = int4_weight().transposed();
  EXPECT_TRUE(packed_layout(b).fragment_order);
  const Floats expected = real_values(b);
  EXPECT_EQ(expected[lines * 33 + 1], (static_cast<float>((97 + 97 / 16) % 16 - 8) - 7) * 4);
  Quantized from = b;
  for (const bool fragment_order : {false, true, true, false}) {
    const Quantized to = room_for(b, fragment_order);
    pack(from, to);
    EXPECT_EQ(real_values(to), expected);
    from = to;
  }
}

TEST(FourBit, APlanKnowsTheOrder) {
  const Quantized b = int4_weight().transposed(), plain = room_for(b, false), packed = room_for(b, true);
  pack(b, plain), pack(b, packed);
  const Tensor x = tensor(counting(depth, 5, -2), {1, depth}), first = filled({1, lines}, 0, DType::float32),
               second = filled({1, lines}, 1, DType::float32);
  fused({}, {x, plain, {}, {first}});
  fused({}, {x, packed, {}, {second}});
  EXPECT_EQ(first.to_floats(), second.to_floats());
  EXPECT_REFUSED(Plan::cached({}, {x, plain, {}, {first}}).run({x, packed, {}, {first}}, {}, nullptr),
                 "in fragment order");
}

TEST(FourBit, QuantizeFindsAGlobalScaleOnlyIfThereIsRoomForOne) {
  Floats elements(32, 21);
  elements[0] = elements[16] = 42;
  const Tensor x = tensor(elements, {2, 16}), global = filled({}, 0, DType::float32);
  const Tensor scales = filled({2, 1}, 0, DType::float8_e4m3fn);
  Quantized out{Tensor({2, 8}, DType::float4_e2m1fn_x2, default_device()), scales, Block{1, 16}};
  EXPECT_EQ(out.format(), Format::nvfp4);
  quantize(x, out);
  EXPECT_EQ(scales.to_floats(), Floats(2, 7));
  EXPECT_EQ(real_values(out), elements);
  out.global_scale = global;
  quantize(x, out);
  EXPECT_EQ(scales.to_floats(), Floats(2, 448));
  EXPECT_EQ(global.to_floats(), Floats{1.0F / 64});
  EXPECT_EQ(real_values(out), elements);
}

TEST(FourBit, AnInputsGradientIsOneProductOfTheStoredWeight) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const TensorView x(nullptr, dtype, {512, 1024}), y(nullptr, dtype, {512, 2048});
    const Quantized weight{{nullptr, DType::int4_x2, {2048, 512}},
                           {nullptr, DType::float16, {2048, 8}},
                           Block{1, 128},
                           TensorView(nullptr, DType::int8, {2048, 8})};
    const Work backward = Work(Recipe("linear wanted=1"), {x, weight}).backward({y}, {y});
    ASSERT_EQ(backward.problems().size(), 1);
    EXPECT_NE(backward.problems()[0].find("b=int4_x2"), std::string::npos);
    EXPECT_EQ(backward.workspace_bytes(), 0);
  }
}

TEST(FourBit, Refusals) {
  const Quantized good = int4_weight();
  const Tensor real = filled({lines, depth}, 0, DType::float32);
  const auto changed = [&](auto member, const auto& value) {
    Quantized tensor = good;
    tensor.*member = value;
    return tensor;
  };
  EXPECT_REFUSED(dequantize(changed(&Quantized::block, std::nullopt), real), "int4 needs blocks of (1, g)");
  EXPECT_REFUSED(dequantize(changed(&Quantized::block, Block{1, 48}), real), "a multiple of 32 or -1");
  EXPECT_REFUSED(dequantize(changed(&Quantized::scales, *good.zero_point), real), "must be floats");
  EXPECT_REFUSED(dequantize(changed(&Quantized::global_scale, good.scales), real), "only nvfp4 may have one");
  EXPECT_REFUSED(quantize(real, changed(&Quantized::fragment_order, true)), "only pack writes that");
  EXPECT_REFUSED(quantize(real, good, Scaling::given), "those of int4 are always found");

  Quantized odd{filled({2, 4}, 0, DType::uint8), filled({2, 1}, 1), Block{1, -1}};
  odd.values.dtype = DType::nf4_x2;
  Quantized ordered{filled({2, 4}, 0, DType::uint8), filled({2, 1}, 1), Block{1, -1}, {}, {}, true};
  ordered.values.dtype = DType::nf4_x2;
  EXPECT_FALSE(packed_layout(odd).fragment_order);
  EXPECT_REFUSED(pack(odd, ordered), "only 4-bit values in runs of 32");
  EXPECT_REFUSED(real_values(ordered), "a multiple of 32 long");
}

}  // namespace
}  // namespace gemmsmith::four_bit
