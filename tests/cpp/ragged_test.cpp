// Ragged and gathered products, and combine, on the CPU. Values are small integers, so results compare exactly.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/arithmetic.hpp"
#include "cpu/schedule.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

using Index = std::int64_t;
using Indices = std::vector<Index>;
using Floats = std::vector<float>;

constexpr float untouched = -77;

Tensor filled_on_cpu(const Dims& shape, float value = untouched) {
  return Tensor::from_floats(Floats(element_count(shape), value), shape, DType::float32);
}

/// Random integers from -2 to 2, times `scale`.
struct Random {
  explicit Random(const Dims& shape, DType dtype = DType::float32, float scale = 1)
      : values(draw(element_count(shape), scale)), tensor(Tensor::from_floats(values, shape, dtype)) {}

  static Floats draw(Index count, float scale) {
    static std::minstd_rand engine;
    Floats values(count);
    for (float& value : values) value = (static_cast<float>(engine() % 5) - 2) * scale;
    return values;
  }

  Floats values;
  Tensor tensor;
};

TensorView view_of(const Indices& indices) { return {indices.data(), DType::int64, {std::ssize(indices)}}; }

Indices offsets_of(const Indices& sizes) {
  Indices offsets(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), offsets.begin() + 1);
  return offsets;
}

/// Indices from -1 to `limit`, so that some are out of range at either end.
Indices picks(Index count, Index limit) {
  Indices indices(count);
  for (Index i = 0; i < count; ++i) indices[i] = (i * 7 + 3) % (limit + 2) - 1;
  return indices;
}

struct Case {
  const char* why;
  Indices sizes;
  Index unused, n, other;
  /// How many rows or columns there are to gather from, or -1 for no gather.
  Index source = -1;
  DType dtype = DType::float32;
};

/// `other` is K under ragged rows, and M under ragged K.
const Case cases[] = {
    {"empty groups at both ends", {0, 5, 0, 70, 1, 0}, 3, 9, 7},
    {"one row in one group", {1}, 0, 4, 3},
    {"one unused row", {0, 0}, 1, 4, 3},
    {"nothing to divide", {0, 0}, 0, 4, 3},
    {"the other size is 0", {2, 3}, 1, 4, 0},
    {"no columns", {2, 3}, 1, 0, 2},
    {"several tiles each way", {300, 1, 90}, 70, 600, 40, -1, DType::bfloat16},
    {"a group of many pieces", {3, 120'000, 0, 999}, 5, 3, 2},
    {"more groups than one step folds", Indices(130, 3), 0, 5, 2},
    {"K in parts", {2, 1}, 0, 256, 3000},
    {"gathered", {0, 40, 100, 3}, 9, 33, 300, 20, DType::bfloat16},
    {"gathered from one", {4, 3}, 0, 5, 6, 1},
    {"gathered from none", {4, 3}, 1, 5, 6, 0},
};

void expect_ragged_rows(const Case& c, bool zero_unused) {
  const Indices offsets = offsets_of(c.sizes);
  const Index groups = std::ssize(c.sizes), m = offsets.back() + c.unused, n = c.n, k = c.other;
  const Index a_rows = c.source < 0 ? m : c.source;
  const Indices gather = picks(m, a_rows);
  const Random a({a_rows, k}, c.dtype), b({groups, k, n}, c.dtype), bias({groups, n}), scale({m, 1}), start({groups});

  const float rest = zero_unused ? 0 : untouched;
  std::vector<Floats> wanted = {Floats(m * n, rest), Floats(groups * n), start.values, Floats(n), Floats(m, rest)};
  for (Index e = 0; e < groups; ++e) {
    for (Index i = offsets[e]; i < offsets[e + 1]; ++i) {
      const Index from = c.source < 0 ? i : gather[i];
      wanted[4][i] = 0;
      for (Index j = 0; j < n; ++j) {
        float z = bias.values[e * n + j] + static_cast<float>(i & 3);
        for (Index l = 0; l < k && from >= 0 && from < a_rows; ++l)
          z += a.values[from * k + l] * b.values[(e * k + l) * n + j];
        z *= scale.values[i];
        wanted[0][i * n + j] = z;
        wanted[1][e * n + j] += z;
        wanted[2][e] = std::max(wanted[2][e], z);
        wanted[3][j] += z;
        wanted[4][i] += z;
      }
    }
  }

  const Epilogue epilogue = Epilogue::parse(
      "inputs bias, scale, start; z = (acc + bias + (row() & 3)) * scale; "
      "return z, sum(z, 0, per_group=True), amax(z, per_group=True, initial=start), sum(z, 0), sum(z, 1)");
  const std::vector outputs = {filled_on_cpu({m, n}), filled_on_cpu({groups, n}), filled_on_cpu({groups}),
                               filled_on_cpu({n}), filled_on_cpu({m})};
  Arguments arguments{a.tensor,
                      b.tensor,
                      {per_group(bias.tensor), scale.tensor, per_group(start.tensor)},
                      {outputs.begin(), outputs.end()},
                      view_of(offsets)};
  if (c.source >= 0) arguments.gather = view_of(gather);
  fused(epilogue, arguments, {.zero_unused_rows = zero_unused ? 0xFFU : 0U});
  for (std::size_t i = 0; i < outputs.size(); ++i) EXPECT_EQ(outputs[i].to_floats(), wanted[i]) << "output " << i;
}

TEST(RaggedRows, MatchANaiveLoop) {
  for (const Case& c : cases) {
    SCOPED_TRACE(c.why);
    expect_ragged_rows(c, false);
    expect_ragged_rows(c, true);
  }
}

/// With `column_major` the product runs transposed, and b comes in two parts.
void expect_ragged_depth(const Case& c, bool column_major) {
  const Indices offsets = offsets_of(c.sizes);
  const Index groups = std::ssize(c.sizes), k = offsets.back() + c.unused, n = c.n, m = c.other;
  const Index a_columns = c.source < 0 ? k : c.source;
  const Indices gather = picks(k, a_columns);
  const Random a({a_columns, m}, c.dtype), bias({groups, m, 1});
  Floats b = Random::draw(k * n, 1);
  std::fill(b.begin() + offsets.back() * n, b.end(), NAN);

  Floats wanted(groups * m * n), totals(groups * n);
  for (Index at = 0; at < std::ssize(wanted); ++at) {
    const Index e = at / n / m, i = at / n % m, j = at % n;
    float z = bias.values[e * m + i];
    for (Index l = offsets[e]; l < offsets[e + 1]; ++l) {
      const Index from = c.source < 0 ? l : gather[l];
      if (from >= 0 && from < a_columns) z += a.values[from * m + i] * b[l * n + j];
    }
    wanted[column_major ? (e * n + j) * m + i : at] = z;
    totals[e * n + j] += z;
  }

  const auto rows_of_b = [&](Index first, Index count) {
    return Tensor::from_floats(std::span(b).subspan(first * n, count * n), {count, n}, c.dtype);
  };
  const Tensor out = filled_on_cpu(column_major ? Dims{groups, n, m} : Dims{groups, m, n}),
               sums = filled_on_cpu({groups, n});
  Arguments arguments{
      a.tensor.view().transposed(),
      column_major ? concat(rows_of_b(0, k / 2), rows_of_b(k / 2, k - k / 2), 0) : Operand(rows_of_b(0, k)),
      {per_group(bias.tensor)},
      {column_major ? out.view().transposed() : out.view(), sums},
      {},
      view_of(offsets)};
  if (c.source >= 0) arguments.gather = view_of(gather);
  fused(Epilogue::parse("z = acc + bias; return z, sum(z, 0, per_group=True)"), arguments);
  EXPECT_EQ(out.to_floats(), wanted);
  EXPECT_EQ(sums.to_floats(), totals);
}

TEST(RaggedDepth, MatchesANaiveLoop) {
  for (const Case& c : cases) {
    SCOPED_TRACE(c.why);
    expect_ragged_depth(c, false);
    expect_ragged_depth(c, true);
  }
}

TEST(Gather, PicksFromEachMatrixOfABatch) {
  const Tensor a = Tensor::from_floats(Floats{1, 2, 3, 4}, {2, 2, 1}, DType::float32);
  const Indices gather = {1, Index{1} << 32, 0};
  const Tensor out = filled_on_cpu({2, 3, 1});
  matmul(a, filled_on_cpu({1, 1}, 10), out, {.options = {.config = "dynamic-copygather"}, .gather = view_of(gather)});
  EXPECT_EQ(out.to_floats(), (Floats{20, 0, 10, 40, 0, 30}));
}

TEST(RaggedRows, MatmulTakesABiasPerGroupAndStridedOffsets) {
  const std::int32_t memory[] = {2, 9, 1, 9, 0};
  const TensorView offsets(memory + 4, DType::int32, {3}, {-2}, {});
  const Tensor bias = Tensor::from_floats(Floats{10, 20, 30, 40}, {2, 2}, DType::float32);
  const Tensor out = filled_on_cpu({3, 2});
  matmul(filled_on_cpu({3, 1}, 1), filled_on_cpu({2, 1, 2}, 1), out, {.bias = bias, .offsets = offsets});
  EXPECT_EQ(out.to_floats(), (Floats{11, 21, 31, 41, untouched, untouched}));
}

TEST(RaggedRows, RoundStochasticallyAsTheDenseProductDoes) {
  const Epilogue rounding = Epilogue::parse("cast(acc + 1.001, bfloat16, stochastic, 5)");
  const Indices offsets = {0, 30, 64};
  const Tensor dense = filled_on_cpu({64, 32}), ragged = filled_on_cpu({64, 32});
  fused(rounding, {filled_on_cpu({64, 0}), filled_on_cpu({0, 32}), {}, {dense}});
  fused(rounding, {filled_on_cpu({64, 0}), filled_on_cpu({2, 0, 32}), {}, {ragged}, view_of(offsets)});
  EXPECT_EQ(ragged.to_floats(), dense.to_floats());
}

TEST(RaggedRows, HaveTheSameBitsOnAnyNumberOfThreads) {
  const Indices offsets = offsets_of({900, 2, 0, 130});
  const Random a({1032, 300}, DType::float32, 0.37F), b({4, 300, 70}, DType::float32, 0.91F);
  const int before = get_num_threads();
  const auto run_on = [&](int threads) {
    set_num_threads(threads);
    const Tensor out = filled_on_cpu({1032, 70}), sums = filled_on_cpu({4, 70});
    fused(Epilogue::parse("acc, sum(acc, 0, per_group=True)"), {a.tensor, b.tensor, {}, {out, sums}, view_of(offsets)});
    return std::pair(out.to_floats(), sums.to_floats());
  };
  EXPECT_EQ(run_on(1), run_on(5));
  set_num_threads(before);
}

TEST(RaggedRows, TilesFollowTheLiveRowsAndShareOutOneLargeGroup) {
  const auto tasks = [](const Indices& sizes) {
    const Indices offsets = offsets_of(sizes);
    const auto unbacked = [](const Dims& shape) { return TensorView(nullptr, DType::float32, shape); };
    const Problem problem(
        {}, {unbacked({8192, 64}), unbacked({4, 64, 512}), {}, {unbacked({8192, 512})}, view_of(offsets)});
    const problem::Product& product = problem.validated().task.product;
    std::vector<std::int32_t> checked(offsets.begin(), offsets.end());
    problem::Bindings bindings;
    bindings[problem::Slot::workspace].data = reinterpret_cast<std::byte*>(checked.data());
    const cpu::Tiling tiling = cpu::choose_tiling(product);
    return cpu::Schedule(product, tiling, bindings).tasks();
  };
  EXPECT_EQ(tasks({1, 0, 2, 0}), 1);
  EXPECT_GE(tasks({2048, 2048, 2048, 2048}), 16);
  EXPECT_EQ(tasks({0, 8192, 0, 0}), tasks({2048, 2048, 2048, 2048}));
}

TEST(Offsets, BadOnesAreRefusedBeforeAnythingIsWritten) {
  const Tensor out = filled_on_cpu({4, 2}), stacked = filled_on_cpu({2, 4, 2}), sums = filled_on_cpu({2});
  const auto run = [&](const Indices& offsets) {
    matmul(filled_on_cpu({4, 3}), filled_on_cpu({2, 3, 2}), out, {.offsets = view_of(offsets)});
  };
  EXPECT_REFUSED(run({1, 2, 4}), "matmul: 'offsets' starts at 1");
  EXPECT_REFUSED(run({0, 3, 2}), "matmul: 'offsets' falls from 3 to 2 at index 2");
  EXPECT_REFUSED(run({0, 2, Index{1} << 32}), "has 4294967296 at index 2");
  const Indices past = {0, 2, 4};
  EXPECT_REFUSED(matmul(filled_on_cpu({4, 3}), filled_on_cpu({3, 2}), stacked, {.k_offsets = view_of(past)}),
                 "'k_offsets' has 4 at index 2, but it must not pass K, which is 3");
  EXPECT_REFUSED(fused(Epilogue::parse("sum(acc, 0)"),
                       {filled_on_cpu({0, 3}), filled_on_cpu({2, 3, 2}), {}, {sums}, view_of(past)}),
                 "has 2 at index 1");
  EXPECT_REFUSED(
      matmul(filled_on_cpu({0, 3}), filled_on_cpu({2, 3, 2}), filled_on_cpu({0, 2}), {.offsets = view_of(past)}),
      "has 2");
  EXPECT_REFUSED(matmul(filled_on_cpu({4, 0}), filled_on_cpu({0, 2}), stacked, {.k_offsets = view_of(past)}), "has 2");
  for (const Tensor& tensor : {out, stacked, sums}) {
    for (const float value : tensor.to_floats()) EXPECT_EQ(value, untouched);
  }
}

TEST(Offsets, ShapesAndTypesAreChecked) {
  const Indices values = {0, 1, 2};
  const TensorView offsets = view_of(values);
  const Tensor a = filled_on_cpu({2, 3}), b = filled_on_cpu({2, 3, 5}), flat = filled_on_cpu({3, 5});
  const auto shape = [](const std::string& text, const Arguments& arguments) {
    return infer_outputs(Epilogue::parse(text), arguments).at(0).shape;
  };
  EXPECT_EQ(shape("sum(acc, 0, True, per_group=True)", {a, b, {}, {}, offsets}), (Dims{2, 1, 5}));
  EXPECT_EQ(shape("sum(acc, keepdims=True)", {a, b, {}, {}, offsets}), (Dims{1, 1}));
  EXPECT_EQ(shape("sum(acc, 1, per_group=True)", {a, flat, {}, {}, {}, offsets}), (Dims{2, 2}));
  EXPECT_EQ(shape("sum(acc, 1)", {a, flat, {}, {}, {}, offsets}), (Dims{2, 5}));

  EXPECT_REFUSED(shape("acc", {a, b, {}, {}, offsets, offsets}), "both 'offsets' and 'k_offsets'");
  EXPECT_REFUSED(shape("acc", {a, b, {}, {}, filled_on_cpu({3})}), "'offsets' is float32");
  EXPECT_REFUSED(shape("acc", {a, b, {}, {}, TensorView(nullptr, DType::int32, {1})}), "E + 1 entries");
  EXPECT_REFUSED(shape("acc", {a, flat, {}, {}, {}, TensorView(nullptr, DType::int32, {32'770})}), "to 32768 groups");
  EXPECT_REFUSED(shape("acc", {a, filled_on_cpu({3, 3, 5}), {}, {}, offsets}), "3 groups need 4");
  EXPECT_REFUSED(shape("acc", {a, flat, {}, {}, offsets}), "must be (E, K, N)");
  EXPECT_REFUSED(shape("acc", {filled_on_cpu({1, 2, 3}), b, {}, {}, offsets}), "must be (M, K)");
  EXPECT_REFUSED(shape("acc", {a, b, {}, {}, {}, offsets}), "must be (M, K) and (K, N)");
  EXPECT_REFUSED(shape("acc", {a, filled_on_cpu({4, 5}), {}, {}, {}, offsets, offsets}), "'gather' picks 3 columns");
  EXPECT_REFUSED(shape("acc", {a, flat, {}, {}, {}, {}, TensorView(nullptr, DType::int32, {2, 1})}), "one axis");
  EXPECT_REFUSED(shape("acc + x", {a, flat, {per_group(a)}}), "'x' is per_group, but the product has no groups");
  EXPECT_REFUSED(shape("acc + x", {a, b, {per_group(flat)}, {}, offsets}), "a first axis of 2");
  EXPECT_REFUSED(shape("acc + x", {a, b, {filled_on_cpu({2, 1, 5})}, {}, offsets}), "use per_group");
  EXPECT_REFUSED(shape("acc + x", {a, flat, {filled_on_cpu({3, 1, 5})}, {}, {}, offsets}), "E is 2");
  EXPECT_REFUSED(shape("sum(acc, per_group=True)", {a, flat}), "the product has no groups");
  EXPECT_REFUSED(shape("sum(acc, 1, per_group=True)", {a, b, {}, {}, offsets}), "must reduce the rows");
  EXPECT_REFUSED(shape("sum(acc, 2, per_group=True)", {a, flat, {}, {}, {}, offsets}), "a group's result has 2 axes");
  EXPECT_REFUSED(shape("sum(acc, 0, initial=x)", {a, b, {per_group(filled_on_cpu({2}))}, {}, offsets}),
                 "'x' is per_group");
}

TEST(Offsets, APlanTellsAnInputPerGroupFromAPlainOneOfItsShape) {
  const Indices offsets = {0, 2, 2};
  const Tensor x = Tensor::from_floats(Floats{1, 2}, {2, 1}, DType::float32), out = filled_on_cpu({2, 1});
  const Epilogue add = Epilogue::parse("acc + x");
  const auto with = [&](const Input& input, const Tensor& to) {
    return Arguments{filled_on_cpu({2, 0}), filled_on_cpu({2, 0, 1}), {input}, {to}, view_of(offsets)};
  };
  fused(add, with(x, out));
  EXPECT_EQ(out.to_floats(), (Floats{1, 2}));
  fused(add, with(per_group(x), out));
  EXPECT_EQ(out.to_floats(), (Floats{1, 1}));
  EXPECT_REFUSED(Plan::cached(add, with(x, out)).run(with(per_group(x), out)), "(2, 1) per group");
  EXPECT_REFUSED(fused(add, with(per_group(x), x)), "'out' shares memory with 'x'");
  fused(Epilogue::parse("sum(acc + 1, 0, per_group=True, initial=x)"), with(per_group(x), x));
  EXPECT_EQ(x.to_floats(), (Floats{3, 2}));
}

TEST(Combine, MatchesANaiveLoop) {
  constexpr Index tokens = 70, n = 600;
  for (const auto& [source, k] : {std::pair<Index, Index>(9, 3), {9, 1}, {9, 0}, {1, 2}, {0, 2}}) {
    const Indices rows = picks(tokens * k, source);
    const Random y({n, source}, DType::bfloat16);
    Floats weights = Random::draw(tokens * k, 1);
    Floats weighted(tokens * n), plain(tokens * n);
    for (Index slot = 0; slot < tokens * k; ++slot) {
      const bool is_skipped = rows[slot] < 0 || rows[slot] >= source;
      if (is_skipped) weights[slot] = NAN;
      for (Index j = 0; j < n && !is_skipped; ++j) {
        plain[slot / k * n + j] += y.values[j * source + rows[slot]];
        weighted[slot / k * n + j] += y.values[j * source + rows[slot]] * weights[slot];
      }
    }
    const TensorView slots(rows.data(), DType::int64, {tokens, k});
    const Tensor out({tokens, n}, DType::float16);
    combine(y.tensor.view().transposed(), slots, Tensor::from_floats(weights, {tokens, k}, DType::float16), out);
    EXPECT_EQ(out.to_floats(), weighted) << source << " rows, k = " << k;
    combine(y.tensor.view().transposed(), slots, std::nullopt, out);
    EXPECT_EQ(out.to_floats(), plain) << source << " rows, k = " << k;
  }
}

TEST(Combine, RefusesBadArguments) {
  const Indices values = {0, 1};
  const TensorView rows(values.data(), DType::int64, {2, 1});
  const Tensor y = filled_on_cpu({2, 3}), out = filled_on_cpu({2, 3});
  combine(y, rows, {}, out);
  EXPECT_REFUSED(combine(y, rows, {}, y), "combine: 'out' shares memory with 'y_rows'");
  EXPECT_REFUSED(combine(TensorView(nullptr, DType::float32, {2, 3}), rows, {}, out), "'y_rows' starts at address");
  EXPECT_REFUSED(combine(y, TensorView(values.data(), DType::int64, {}), {}, out), "'rows' has no axes");
  EXPECT_REFUSED(combine(y, filled_on_cpu({2, 1}), {}, out), "'rows' is float32");
  EXPECT_REFUSED(combine(y, rows, filled_on_cpu({2, 2}), out), "'weights' is (2, 2)");
  EXPECT_REFUSED(combine(y, rows, rows, out), "'weights' is int64");
  EXPECT_REFUSED(combine(y, rows, {}, filled_on_cpu({3, 3})), "the result is (2, 3)");
  EXPECT_REFUSED(combine(y, rows, {}, out, {.max_sms = 0}), "'max_sms' is 0");
}

}  // namespace
}  // namespace gemmsmith
