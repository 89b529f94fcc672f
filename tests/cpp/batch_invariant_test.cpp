// With `batch_invariant`, a row of a product on the CPU has the same bits in any company.

#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <vector>

#include "core/arithmetic.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

using Int = std::int64_t;
using Floats = std::vector<float>;
constexpr Int m = 270, n = 300, k = 1100;

TensorView noise(const Dims& shape, DType dtype, float spread = 1) {
  std::minstd_rand random(element_count(shape));
  std::uniform_real_distribution<float> uniform(-spread, spread);
  Floats values(element_count(shape));
  for (float& value : values) value = uniform(random);
  return Tensor::from_floats(values, shape, dtype);
}

TensorView indices(const Floats& values) { return Tensor::from_floats(values, {std::ssize(values)}, DType::int32); }

TensorView rows_of(TensorView matrix, Int first, Int count) {
  matrix.data = static_cast<std::byte*>(matrix.data) + first * matrix.strides[0] * size_of(matrix.dtype);
  matrix.shape[0] = count;
  return matrix;
}

/// A weight, or a part of one, that `groups` groups share.
TensorView shared(TensorView matrix, Int groups) {
  matrix.shape = {groups, matrix.shape[0], matrix.shape[1]};
  matrix.strides = {0, matrix.strides[0], matrix.strides[1]};
  return matrix;
}

/// The bits of each row: those of its results, and of their sum.
using Rows = std::vector<std::vector<std::uint32_t>>;

Rows evaluate(Arguments arguments, const std::string& config = {}, bool column_major = false) {
  static const Epilogue epilogue = Epilogue::parse("gelu(acc), sum(acc, axis=-1)");
  const Int rows = infer_outputs(epilogue, arguments).at(0).shape[0];
  const Tensor out(column_major ? Dims{n, rows} : Dims{rows, n}, DType::float32), sums({rows}, DType::float32);
  arguments.outputs = {column_major ? out.view().transposed() : out.view(), sums};
  fused(epilogue, arguments, {.config = config, .batch_invariant = true});
  const Floats values = out.to_floats(), totals = sums.to_floats();
  Rows bits(rows);
  for (Int row = 0; row < rows; ++row) {
    for (Int column = 0; column < n; ++column) {
      bits[row].push_back(std::bit_cast<std::uint32_t>(values[column_major ? column * rows + row : row * n + column]));
    }
    bits[row].push_back(std::bit_cast<std::uint32_t>(totals[row]));
  }
  return bits;
}

void check_invariance(const TensorView& a, const Operand& b, const Operand& experts) {
  const Rows all = evaluate({a, b});
  for (const auto& [first, count] : {std::pair<Int, Int>(0, 1), {269, 1}, {7, 3}, {250, 17}, {1, 66}}) {
    const Rows expected(all.begin() + first, all.begin() + first + count);
    EXPECT_TRUE(evaluate({rows_of(a, first, count), b}) == expected) << count << " from " << first;
    EXPECT_TRUE(evaluate({rows_of(a, first, count), b}, "cpu-eigen", true) == expected) << count << " from " << first;
  }
  EXPECT_TRUE(evaluate({.a = a, .b = experts, .offsets = indices({0, 1, 1, 6, m})}) == all);
  const Rows picked = {all[200], all[3], all[200]};
  EXPECT_TRUE(evaluate({.a = a, .b = b, .gather = indices({200, 3, 200})}) == picked);
  EXPECT_TRUE(evaluate({.a = a, .b = experts, .offsets = indices({0, 0, 2, 3, 3}), .gather = indices({200, 3, 200})}) ==
              picked);
}

TEST(BatchInvariant, PlainProducts) {
  const TensorView wide = noise({k, n}, DType::float32), narrow = noise({n, k}, DType::bfloat16).transposed();
  check_invariance(noise({k, m}, DType::float32).transposed(), wide, shared(wide, 4));
  check_invariance(noise({m, k}, DType::bfloat16), narrow, shared(narrow, 4));
}

TEST(BatchInvariant, QuantizedProducts) {
  const TensorView a = noise({m, k}, DType::float16);
  const Quantized shifted{noise({k, n}, DType::int8, 100), noise({n}, DType::float32), {}, noise({n}, DType::int32, 9)};
  check_invariance(a, shifted, Quantized{shared(shifted.values, 4), shifted.scales, {}, shifted.zero_point});
  const Quantized mx = Quantized::mx(Format::mxfp4, noise({n, k / 2}, DType::uint8, 255),
                                     noise({n, ceil_div(k, 32)}, DType::float8_e8m0fnu))
                           .transposed();
  check_invariance(a, mx, Quantized{shared(mx.values, 4), mx.scales, mx.block});
}

TEST(BatchInvariant, SumsTakeTheOrderOfKOnAnyNumberOfThreads) {
  const Int rows = 5, columns = 131, depth = 5000;
  const Tensor a = Tensor::copy_of(noise({rows, depth}, DType::float32), {}),
               b = Tensor::copy_of(noise({depth, columns}, DType::float32), {});
  const Floats left = a.to_floats(), right = b.to_floats();
  Floats expected(rows * columns);
  for (Int i = 0; i < rows * columns; ++i) {
    for (Int l = 0; l < depth; ++l) expected[i] += left[i / columns * depth + l] * right[l * columns + i % columns];
  }
  const int before = get_num_threads();
  for (const int threads : {1, 3}) {
    set_num_threads(threads);
    const Tensor out({rows, columns}, DType::float32);
    fused({}, {a, b, {}, {out}}, {.batch_invariant = true});
    EXPECT_TRUE(out.to_floats() == expected);
  }
  set_num_threads(before);
}

TEST(BatchInvariant, WhatDependsOnOtherRowsIsRefused) {
  const Tensor x({4, 4}, DType::bfloat16), out({4, 4}, DType::bfloat16), groups({1, 4, 4}, DType::bfloat16);
  const Options invariant{.batch_invariant = true};
  EXPECT_REFUSED(fused({}, {.a = x, .b = x, .outputs = {groups}, .k_offsets = indices({0, 4})}, invariant),
                 "'k_offsets'");
  EXPECT_REFUSED(fused(Epilogue::parse("cast(acc, bf16, stochastic, 1)"), {x, x, {}, {out}}, invariant),
                 "stochastic rounding");
  EXPECT_REFUSED(fused({}, {x, x, {}, {out}}, {.config = "split2", .batch_invariant = true}), "K cannot be split");
}

TEST(BatchInvariant, OtherwiseTheCpuIgnoresSplits) {
  const Tensor x({4, 4}, DType::bfloat16), out({4, 4}, DType::bfloat16);
  const auto plan = [&](const char* config) { return Plan(Problem({}, {x, x, {}, {out}}, {.config = config})); };
  for (const char* config : {"split1", "split256", "split4-static-copygather"}) EXPECT_NO_THROW(plan(config));
  for (const char* config : {"split", "split0", "split257", "split4-", "split4static", "static-split4"}) {
    EXPECT_REFUSED(plan(config), "'config' is");
  }
}

}  // namespace
}  // namespace gemmsmith
