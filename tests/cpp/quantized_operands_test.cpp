// Products of 8-bit and MX operands against a naive sum, on the CPU. Values are small
// integers and scales are powers of two, so results are exact.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/arithmetic.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

using Int = std::int64_t;
using Floats = std::vector<float>;
constexpr Device device = Device::cpu();
constexpr DType e4m3 = DType::float8_e4m3fn, e5m2 = DType::float8_e5m2, int8 = DType::int8;
constexpr DType fp4 = DType::float4_e2m1fn_x2, e8m0 = DType::float8_e8m0fnu;

/// A contiguous tensor, with its elements at hand. It broadcasts to three axes.
struct Array {
  Dims shape;
  Floats elements;
  TensorView view;

  Array(const Dims& shape, DType dtype, const Floats& choices, int packed_axis = -1)
      : shape(shape), elements(element_count(shape)) {
    std::minstd_rand random(elements.size() + choices.size());
    for (float& element : elements) element = choices[random() / 8 % choices.size()];
    view = dtype == fp4 ? packed(packed_axis) : Tensor::from_floats(elements, shape, dtype, device).view();
  }
  /// Its bytes are contiguous along `axis`.
  TensorView packed(int axis) const {
    Dims stored = shape;
    Floats ordered = elements;
    if (axis == -2) {
      std::swap(stored[-1], stored[-2]);
      for (Int i = 0; i < std::ssize(ordered); ++i)
        ordered[i] = at(i / size(-2) / size(-1), i % size(-2), i / size(-2));
    }
    stored[-1] /= 2;
    const TensorView bytes = Tensor::from_floats(ordered, stored, fp4, device);
    return axis == -2 ? bytes.transposed() : bytes;
  }
  Int size(int axis) const { return -axis <= shape.size() ? shape[axis] : 1; }
  float at(Int batch, Int row, Int column) const {
    return elements[(batch % size(-3) * size(-2) + row % size(-2)) * size(-1) + column % size(-1)];
  }
};

struct Layout {
  std::optional<Dims> scales = {};
  std::optional<Block> block = {};
  std::optional<Dims> zero_point = {};
  DType scales_type = DType::float32;
};

struct Factor {
  Array values, scales, zero_point;
  Layout layout;

  Factor(const Dims& shape, DType dtype, const Layout& layout = {})
      : values(shape, dtype, {-3, -2, -1, 0, 1, 2, 3}, layout.block && layout.block->rows > 1 ? -2 : -1),
        scales(layout.scales.value_or(Dims()), layout.scales_type, layout.scales ? Floats{0.5, 2, 4} : Floats{1}),
        zero_point(layout.zero_point.value_or(Dims()), DType::int32, layout.zero_point ? Floats{-2, 1, 3} : Floats{0}),
        layout(layout) {}

  Quantized quantized() const {
    return {values.view, scales.view, layout.block, layout.zero_point ? std::optional(zero_point.view) : std::nullopt};
  }
  Operand operand() const { return layout.scales ? Operand(quantized()) : Operand(values.view); }
  double at(Int batch, Int row, Int column) const {
    const auto [rows, columns] = layout.block.value_or(Block());
    const Int r = rows < 0 ? 0 : row / rows, c = columns < 0 ? 0 : column / columns;
    return (values.at(batch, row, column) - zero_point.at(batch, r, c)) * scales.at(batch, r, c);
  }
};

struct Call {
  std::vector<Factor> b;
  int axis = -1;
  /// The product as it is, which takes its columns apart in some way.
  const char* epilogue = "acc";
  Floats offsets = {}, k_offsets = {}, gather = {};
  bool k_offsets_in_blocks = false;

  double b_at(Int batch, Int k, Int column) const {
    Int& along = axis == -1 ? column : k;
    if (along < b[0].values.size(axis)) return b[0].at(batch, k, column);
    along -= b[0].values.size(axis);
    return b[1].at(batch, k, column);
  }
  Operand operand() const {
    if (b.size() == 1) return b[0].operand();
    return b[0].layout.scales ? concat(b[0].quantized(), b[1].quantized(), axis)
                              : concat(b[0].values.view, b[1].values.view, axis);
  }
};

std::optional<TensorView> indices_if_any(const Floats& values) {
  if (values.empty()) return std::nullopt;
  return Tensor::from_floats(values, {std::ssize(values)}, DType::int32, device).view();
}

double expected_at(const Factor& a, const Call& call, Int batch, Int row, Int column) {
  const bool ragged_k = !call.k_offsets.empty();
  if (!call.offsets.empty()) batch = std::ranges::upper_bound(call.offsets, row) - call.offsets.begin() - 1;
  const auto end = ragged_k ? static_cast<Int>(call.k_offsets[batch + 1]) : a.values.size(-1);
  double sum = 0;
  for (auto k = ragged_k ? static_cast<Int>(call.k_offsets[batch]) : 0; k < end; ++k) {
    Int source_row = row, source_k = k;
    Int& index = ragged_k ? source_k : source_row;
    if (!call.gather.empty()) index = static_cast<Int>(call.gather[index]);
    if (index < 0 || index >= a.values.size(ragged_k ? -1 : -2)) continue;
    sum += a.at(batch, source_row, source_k) * call.b_at(batch, k, column);
  }
  return sum;
}

void check(const Factor& a, const Call& call) {
  const Epilogue epilogue = Epilogue::parse(call.epilogue);
  Arguments arguments{a.operand(),
                      call.operand(),
                      {},
                      {},
                      indices_if_any(call.offsets),
                      indices_if_any(call.k_offsets),
                      indices_if_any(call.gather)};
  arguments.k_offsets_in_blocks = call.k_offsets_in_blocks;
  const Dims shape = infer_outputs(epilogue, arguments).at(0).shape;
  const Tensor out(shape, DType::float32, device);
  arguments.outputs = {out};
  fused(epilogue, arguments);
  const Floats found = out.to_floats();
  for (Int i = 0; i < std::ssize(found); ++i) {
    const Int row = i / shape[-1];
    ASSERT_EQ(found[i], expected_at(a, call, row / shape[-2], row % shape[-2], i % shape[-1])) << "element " << i;
  }
}

#define CHECK_PRODUCT(...)      \
  {                             \
    SCOPED_TRACE(#__VA_ARGS__); \
    check(__VA_ARGS__);         \
  }

constexpr const char* in_halves = "join_halves(*halves(acc))";
constexpr const char* in_pairs = "join_pairs(*pairs(acc))";
constexpr Block tokens{1, 128}, squares{128, 128};

TEST(QuantizedOperands, AnyTypesPair) {
  for (const auto& [left, right] :
       {std::pair(e4m3, e5m2), {int8, int8}, {int8, e4m3}, {DType::bfloat16, int8}, {e5m2, DType::float16}}) {
    CHECK_PRODUCT({{7, 50}, left}, {{{{50, 24}, right}}});
  }
}

TEST(QuantizedOperands, ScalesFollowBatchesBlocksAndSplits) {
  CHECK_PRODUCT({{2, 7, 32}, e4m3, {Dims{2, 7, 1}}}, {{{{32, 24}, e4m3, {Dims{24}}}}, -1, in_halves});
  CHECK_PRODUCT({{2, 7, 32}, e4m3, {Dims{2, 2, 1}, Block{4, -1}}},
                {{{{32, 24}, e4m3, {Dims{1, 5}, Block{-1, 5}}}}, -1, in_pairs});
  CHECK_PRODUCT({{2, 7, 32}, int8, {Dims{}}}, {{{{2, 32, 24}, int8, {Dims{2, 1, 5}, Block{-1, 5}}}}, -1, in_halves});
}

TEST(QuantizedOperands, ScalesVaryAlongK) {
  CHECK_PRODUCT({{2, 9, 300}, e4m3, {Dims{2, 9, 3}, tokens}},
                {{{{300, 300}, e4m3, {Dims{3, 3}, squares}}}, -1, in_halves});
  CHECK_PRODUCT({{9, 300}, int8, {Dims{9, 3}, tokens}}, {{{{300, 24}, int8, {Dims{}}}}});
  CHECK_PRODUCT({{9, 70}, DType::bfloat16}, {{{{70, 24}, int8, {Dims{70, 1}}}}, -1, in_pairs});
  CHECK_PRODUCT({{9, 300}, e4m3, {Dims{9, 3}, tokens}}, {{{{100, 24}, e4m3}, {{200, 24}, e4m3}}, -2});
}

TEST(QuantizedOperands, PartsOfAConcatHaveTheirOwnScales) {
  const Factor a({5, 300}, e4m3, {Dims{5, 1}});
  const Factor per_column({300, 16}, e4m3, {Dims{16}}), in_squares({300, 16}, e4m3, {Dims{3, 1}, squares});
  CHECK_PRODUCT(a, {{per_column, {{300, 16}, e4m3, {Dims{}}}}});
  CHECK_PRODUCT(a, {{per_column, {{300, 8}, e4m3, {Dims{}}}}, -1, in_pairs});
  CHECK_PRODUCT(a, {{in_squares, in_squares}});
  CHECK_PRODUCT(a, {{per_column, in_squares}});
  CHECK_PRODUCT(a, {{{{300, 24}, e4m3, {Dims{2, 5}, Block{256, 5}}}, in_squares}});
}

TEST(QuantizedOperands, ZeroPointsAreExact) {
  const Factor a({2, 7, 48}, int8, {Dims{7, 1}, {}, Dims{2, 7, 1}}), b({48, 24}, int8, {Dims{}, {}, Dims{24}});
  CHECK_PRODUCT(a, {{b}, -1, in_halves});
  CHECK_PRODUCT(a, {{b, {{48, 8}, int8, {Dims{8}, {}, Dims{}}}}, -1, in_pairs});
  CHECK_PRODUCT(a, {{{{16, 24}, int8}, {{32, 24}, int8}}, -2});
  CHECK_PRODUCT({{7, 48}, DType::bfloat16}, {{b}});
}

TEST(QuantizedOperands, ScalesAndZeroPointsFollowGroupsAndTheGather) {
  const Floats offsets = {0, 2, 2, 7}, gather = {4, -1, 0, 0, 9, 2, 3};
  const Factor b({3, 300, 24}, int8, {Dims{3, 1, 24}, {}, Dims{3, 1, 1}});
  CHECK_PRODUCT({{5, 300}, int8, {Dims{5, 1}, {}, Dims{5, 1}}}, {.b = {b}, .offsets = offsets, .gather = gather});
  CHECK_PRODUCT({{5, 300}, int8, {Dims{3, 1, 1}, {}, Dims{3, 1, 1}}}, {.b = {b}, .offsets = offsets, .gather = gather});
  CHECK_PRODUCT({{1, 300}, int8, {Dims{}, {}, Dims{}}}, {.b = {b}, .offsets = offsets, .gather = gather});
  CHECK_PRODUCT({{5, 300}, e4m3, {Dims{3, 3}, Block{2, 128}}},
                {.b = {{{3, 300, 24}, e4m3, {Dims{3, 3, 1}, squares}}}, .offsets = offsets, .gather = gather});
  CHECK_PRODUCT({{6, 5}, int8, {Dims{3, 6, 1}, {}, Dims{6, 1}}},
                {.b = {{{7, 24}, int8, {Dims{24}, {}, Dims{3, 1, 24}}}}, .k_offsets = offsets, .gather = gather});
}

TEST(QuantizedOperands, ScalesVaryAlongARaggedKOfWholeBlocks) {
  const Factor a({9, 512}, e4m3, {Dims{9, 4}, tokens}), b({512, 24}, e4m3, {Dims{4, 24}, Block{128, 1}});
  CHECK_PRODUCT(a, {.b = {b}, .k_offsets = {0, 256, 384}, .k_offsets_in_blocks = true});
  EXPECT_REFUSED(check(a, {.b = {b}, .k_offsets_in_blocks = true}), "that needs 'k_offsets'");
}

TEST(QuantizedOperands, SumsOfInt8AreExactUpToTheLimit) {
  constexpr Int k = 131'071;
  const Array a({2, k}, int8, {127}), b({k, 3}, int8, {-127});
  const Tensor out({2, 3}, DType::int32, device);
  fused(Epilogue::parse("acc + extra"), {a.view, b.view, {Int{127} * 127 * k + 1}, {out}});
  EXPECT_EQ(out.to_floats(), Floats(6, 1));
  EXPECT_REFUSED(infer_outputs({}, {TensorView(nullptr, int8, {1, k + 1}), TensorView(nullptr, int8, {k + 1, 1})}),
                 "above 131071");
}

/// With blocks along `axis`.
Factor mx(const Dims& shape, DType dtype, int axis) {
  Dims scales = shape;
  scales[axis] = ceil_div(shape[axis], 32);
  return {shape, dtype, {scales, axis == -1 ? Block{1, 32} : Block{32, 1}, {}, e8m0}};
}

TEST(MxOperands, BlocksLieAlongEitherAxisOfEitherOperand) {
  for (const DType dtype : {fp4, e4m3, e5m2}) {
    for (const int axis : {-1, -2}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " along " << axis);
      for (const char* epilogue : {"acc", in_halves, in_pairs}) {
        CHECK_PRODUCT({{2, 3, 70}, DType::bfloat16}, {{mx({2, 70, 74}, dtype, axis)}, -1, epilogue});
      }
      CHECK_PRODUCT(mx({2, 34, 70}, dtype, axis), {{{{70, 6}, DType::float16}}});
      CHECK_PRODUCT(mx({40, 600}, dtype, axis), {{mx({600, 40}, fp4, axis)}});
      CHECK_PRODUCT(mx({3, 2, 2}, dtype, axis), {{mx({2, 2}, dtype, axis)}, -1, in_halves});
      CHECK_PRODUCT({{3, 0}, DType::float32}, {{mx({0, 4}, dtype, axis)}});
    }
  }
  CHECK_PRODUCT(mx({3, 1, 40}, e4m3, -2), {{{{40, 6}, DType::bfloat16}}});
  CHECK_PRODUCT({{2, 9000}, DType::float32}, {{mx({9000, 3}, fp4, -2)}});
}

TEST(MxOperands, TheOtherOperandMayHaveScalesOfItsOwn) {
  CHECK_PRODUCT({{5, 300}, e4m3, {Dims{5, 3}, tokens}}, {{mx({300, 8}, fp4, -2)}});
  CHECK_PRODUCT({{5, 300}, int8, {Dims{5, 1}}}, {{mx({300, 8}, e4m3, -2)}});
  CHECK_PRODUCT(mx({5, 300}, fp4, -1), {{{{300, 8}, int8, {Dims{8}}}}});
}

TEST(MxOperands, RaggedRowsAndGathers) {
  const Floats offsets = {0, 3, 3, 6}, gather = {35, 0, -1, 33, 36, 1};
  for (const DType dtype : {fp4, e4m3}) {
    for (const int axis : {-1, -2}) {
      const Factor b = mx({3, 70, 38}, dtype, axis);
      CHECK_PRODUCT(mx({6, 70}, dtype, axis), {{b}, -1, in_halves, offsets});
      CHECK_PRODUCT(mx({36, 70}, dtype, axis), {{b}, -1, in_pairs, offsets, {}, gather});
    }
  }
}

TEST(MxOperands, Concats) {
  for (const DType dtype : {fp4, e5m2}) {
    for (const int axis : {-1, -2}) {
      for (const Int depth : {2, 70}) {
        const Factor a({3, depth}, DType::bfloat16);
        CHECK_PRODUCT(a, {{mx({2, depth, 38}, dtype, axis), mx({2, depth, 38}, dtype, axis)}, -1, in_halves});
        CHECK_PRODUCT(a, {{mx({2, depth, 32}, dtype, axis), mx({2, depth, 42}, dtype, axis)}, -1, in_halves});
        CHECK_PRODUCT(a, {{mx({depth, 64}, dtype, axis), mx({depth, 2}, dtype, axis)}, -1, in_pairs});
      }
    }
  }
  CHECK_PRODUCT(mx({3, 70}, fp4, -1), {{{{33, 5}, DType::bfloat16}, {{37, 5}, DType::bfloat16}}, -2});
}

TEST(MxOperands, VectorsHaveTheirBlocksAlongK) {
  const Factor x = mx({70}, fp4, -1);
  float expected = 0;
  for (Int k = 0; k < 70; ++k) expected += static_cast<float>(x.at(0, 0, k) * x.at(0, 0, k));
  const Tensor out({}, DType::float32);
  matmul(x.operand(), x.operand(), out);
  EXPECT_EQ(out.to_floats(), Floats{expected});
}

TensorView shaped(const Dims& shape, DType dtype = DType::float32) { return {nullptr, dtype, shape}; }

TEST(QuantizedOperands, DefaultOutputTypesFollowA) {
  const auto type_of = [](const char* text, const Operand& a, const Operand& b) {
    return infer_outputs(Epilogue::parse(text), {a, b}).at(0).dtype;
  };
  const TensorView bytes = shaped({4, 4}, int8);
  const Quantized scaled{bytes, shaped({})};
  EXPECT_EQ(type_of("relu(acc + 1)", bytes, bytes), DType::int32);
  EXPECT_EQ(type_of("acc * 0.5", bytes, bytes), DType::float32);
  EXPECT_EQ(type_of("acc", bytes, scaled), DType::float32);
  EXPECT_EQ(type_of("acc", scaled, bytes), DType::bfloat16);
  EXPECT_EQ(type_of("acc", shaped({4, 4}, e5m2), bytes), DType::bfloat16);
  EXPECT_EQ(type_of("acc", shaped({4, 4}, DType::float16), scaled), DType::float16);
}

TEST(QuantizedOperands, BadScalesAreRefused) {
  const TensorView a = shaped({8, 256}, int8), b = shaped({256, 16}, int8), one = shaped({}),
                   zero = shaped({}, DType::int32);
  const auto infer = [](const Operand& left, const Operand& right) { return infer_outputs({}, {left, right}); };
  EXPECT_REFUSED(infer(Quantized{a, shaped({8})}, b), "(8, 1) for one per row");
  EXPECT_REFUSED(infer(Quantized{a, shaped({2, 8}), tokens}, b), "need (8, 2)");
  EXPECT_REFUSED(infer(Quantized{a, one, Block{0, 1}}, b), "'block' is (0, 1)");
  EXPECT_REFUSED(infer(Quantized{a, zero}, b), "must be floats");
  EXPECT_REFUSED(infer(a, Quantized{b, shaped({16, 16}), Block{16, 1}}), "(2, 16) with block=(128, 1)");
  EXPECT_REFUSED(infer(Quantized{a, one, {}, shaped({256}, DType::int32)}, b), "cannot vary along K");
  EXPECT_REFUSED(infer(Quantized{a, shaped({8, 2}), tokens}, Quantized{b, one, {}, zero}), "no zero points");
  EXPECT_REFUSED(infer(Quantized{shaped({8, 256}, e4m3), one, {}, zero}, b), "only int8");
  EXPECT_REFUSED(infer(shaped({8, 512}, int8), concat(Quantized{b, one}, Quantized{b, one}, -2)),
                 "only be joined along N");
  EXPECT_REFUSED(
      infer_outputs({}, {.a = Quantized{a, shaped({8, 2}), tokens}, .b = b, .k_offsets = shaped({3}, DType::int32)}),
      "with 'k_offsets' scales cannot vary");
}

TEST(MxOperands, BytesTakeTheirLogicalShape) {
  const TensorView scales = shaped({3, 8, 2}, DType::uint8);
  for (const Dims& bytes : {Dims{3, 8, 32}, Dims{3, 8, 2, 16}}) {
    const Quantized weight = Quantized::mx(Format::mxfp4, shaped(bytes, DType::uint8), scales).transposed();
    EXPECT_EQ(weight.shape(), (Dims{3, 64, 8}));
    EXPECT_EQ(weight.format(), Format::mxfp4);
    EXPECT_EQ(infer_outputs({}, {shaped({5, 64}, int8), weight}).at(0).dtype, DType::bfloat16);
  }
  EXPECT_REFUSED(Quantized::mx(Format::mxfp4, shaped({3, 8, 4, 8}, fp4), scales), "16 bytes");
  EXPECT_REFUSED(Quantized::mx(Format::mxfp4, {nullptr, fp4, {3, 8, 2, 16}, {512, 64, 32, 1}, device}, scales),
                 "contiguous");
  EXPECT_REFUSED(Quantized::mx(Format::mxfp8, shaped({3, 8, 64}, e5m2), scales), "uint8 or float8_e4m3fn");
}

TEST(MxOperands, MisusesAreRefused) {
  const TensorView a = shaped({4, 64}), bytes = shaped({4, 4}, DType::uint8);
  const Quantized b = mx({64, 4}, fp4, -2).quantized(), across = mx({64, 4}, fp4, -1).quantized();
  const Quantized shifted{shaped({4, 64}, int8), shaped({}), {}, shaped({}, DType::int32)};
  EXPECT_REFUSED(infer_outputs({}, {a, b.values}), "its scales in a Quantized");
  EXPECT_REFUSED(infer_outputs({}, {a, Quantized{b.values, shaped({3, 4}, e8m0), b.block}}), "need (2, 4)");
  EXPECT_REFUSED(infer_outputs({}, {a, Quantized{shaped({64, 4}, e4m3), b.scales}}), "no block");
  EXPECT_REFUSED(infer_outputs({}, {a, Quantized{shaped({64, 4}, DType::uint8), shaped({})}}), "are uint8");
  EXPECT_REFUSED(infer_outputs({}, {shifted, b}), "no zero points");
  EXPECT_REFUSED(infer_outputs({}, {.a = a, .b = b, .k_offsets = shaped({3}, DType::int32)}), "Dequantize it");
  EXPECT_REFUSED(infer_outputs({}, {a, concat(b, across, -1)}), "must agree");
  EXPECT_REFUSED(Problem(Epilogue::parse(in_pairs), {a, concat(across, across, -1), {}, {shaped({4, 8})}}),
                 "within a block");
  EXPECT_REFUSED(infer_outputs(Epilogue::parse("acc + x"), {a, b, {bytes}}), "'x' is uint8");
  EXPECT_REFUSED(Problem({}, {a, b, {}, {bytes}}), "'out' is uint8");
  EXPECT_REFUSED(Epilogue::parse("cast(acc, e8m0)"), "parts of an MX tensor");
}

TEST(QuantizedOperands, APlanKnowsItsBlocksAndGuardsItsScales) {
  const Tensor a({4, 4}, e4m3), b({4, 1}, e4m3), scales({2, 1}, DType::float32), out({4, 1}, DType::float32);
  const Plan plan{Problem({}, {Quantized{a, scales, Block{2, -1}}, b, {}, {out}})};
  EXPECT_REFUSED(plan.run({Quantized{a, scales, Block{3, -1}}, b, {}, {out}}), "of (3, -1) blocks");
  EXPECT_REFUSED(matmul(Quantized{a, out}, b, out), "shares memory with 'a.scales'");
}

}  // namespace
}  // namespace gemmsmith
