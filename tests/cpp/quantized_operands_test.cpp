// Products of 8-bit operands against a naive sum, on the CPU. Values are small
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

/// A contiguous tensor, with its elements at hand. It broadcasts to three axes.
struct Array {
  Dims shape;
  Floats elements;
  TensorView view;

  Array(const Dims& shape, DType dtype, const Floats& choices) : shape(shape), elements(element_count(shape)) {
    std::minstd_rand random(elements.size() + choices.size());
    for (float& element : elements) element = choices[random() / 8 % choices.size()];
    view = Tensor::from_floats(elements, shape, dtype, device);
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
};

struct Factor {
  Array values, scales, zero_point;
  Layout layout;

  Factor(const Dims& shape, DType dtype, const Layout& layout = {})
      : values(shape, dtype, {-3, -2, -1, 0, 1, 2, 3}),
        scales(layout.scales.value_or(Dims()), DType::float32, layout.scales ? Floats{0.5, 2, 4} : Floats{1}),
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

std::optional<TensorView> indices(const Floats& values) {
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
  Arguments arguments{a.operand(),         call.operand(), {}, {}, indices(call.offsets), indices(call.k_offsets),
                      indices(call.gather)};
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

TEST(QuantizedOperands, SumsOfInt8AreExactUpToTheLimit) {
  constexpr Int k = 131'071;
  const Array a({2, k}, int8, {127}), b({k, 3}, int8, {-127});
  const Tensor out({2, 3}, DType::int32, device);
  fused(Epilogue::parse("acc + extra"), {a.view, b.view, {Int{127} * 127 * k + 1}, {out}});
  EXPECT_EQ(out.to_floats(), Floats(6, 1));
  EXPECT_REFUSED(infer_outputs({}, {TensorView(nullptr, int8, {1, k + 1}), TensorView(nullptr, int8, {k + 1, 1})}),
                 "above 131071");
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
  EXPECT_REFUSED(infer(a, Quantized{b, shaped({8, 16}), Block{32, 1}}), "(2, 16) with block=(128, 1)");
  EXPECT_REFUSED(infer(Quantized{a, one, {}, shaped({256}, DType::int32)}, b), "cannot vary along K");
  EXPECT_REFUSED(infer(Quantized{a, shaped({8, 2}), tokens}, Quantized{b, one, {}, zero}), "no zero points");
  EXPECT_REFUSED(infer(Quantized{shaped({8, 256}, e4m3), one, {}, zero}, b), "only int8");
  EXPECT_REFUSED(infer(shaped({8, 512}, int8), concat(Quantized{b, one}, Quantized{b, one}, -2)),
                 "only be joined along N");
  EXPECT_REFUSED(
      infer_outputs({}, {.a = Quantized{a, shaped({8, 2}), tokens}, .b = b, .k_offsets = shaped({3}, DType::int32)}),
      "with 'k_offsets' scales cannot vary");
}

TEST(QuantizedOperands, APlanKnowsItsBlocksAndGuardsItsScales) {
  const Tensor a({4, 4}, e4m3), b({4, 1}, e4m3), scales({2, 1}, DType::float32), out({4, 1}, DType::float32);
  const Plan plan{Problem({}, {Quantized{a, scales, Block{2, -1}}, b, {}, {out}})};
  EXPECT_REFUSED(plan.run({Quantized{a, scales, Block{3, -1}}, b, {}, {out}}), "of (3, -1) blocks");
  EXPECT_REFUSED(matmul(Quantized{a, out}, b, out), "shares memory with the scales of 'a'");
}

}  // namespace
}  // namespace gemmsmith
