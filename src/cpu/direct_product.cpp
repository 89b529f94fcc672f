#include "cpu/direct_product.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/weight_reader.hpp"

namespace gemmsmith::cpu {
namespace {

struct DirectOperands {
  /// For each step of k, the factors of each row in turn.
  const std::uint32_t* factors;
  /// For each 16 columns, the sums of each row in turn.
  Reals* totals;
};

/// Sums each run afresh, which keeps rounding errors as small as a library's. `per_word` is 2 for bfloat16, or 1.
template <int rows, int per_word>
class RunSummer {
 public:
  using Target = DirectOperands;
  static constexpr bool fears_tiny_scales = per_word == 2;

  RunSummer(const Target& target, std::size_t column, std::size_t k)
      : factors_(target.factors + k / per_word * rows), totals_(target.totals + column / word_lanes * rows) {
#pragma GCC unroll 16
    for (int i = 0; i < chains * rows; ++i) sums_[i / rows][i % rows] = Reals{};
  }

  [[gnu::always_inline]] void take(int index, const Reals& first, const Reals& second) {
    Words pairs;
    pair_up(first, second, pairs);
    const int word = index / per_word;
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
      const std::uint32_t* factors = factors_ + row * step_words + word;
      if constexpr (per_word == 2) {
        add_pair_products(*factors, pairs, sums_[word % chains][row]);
      } else {
        add_product(std::bit_cast<float>(factors[0]), first, sums_[word % chains][row]);
        add_product(std::bit_cast<float>(factors[1]), second, sums_[(word + 1) % chains][row]);
      }
    }
  }
  void advance() { factors_ += rows * step_words; }
  [[gnu::always_inline]] void finish() {
#pragma GCC unroll 16
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
      for (int chain = 1; chain < chains; ++chain) sums_[0][row] += sums_[chain][row];
      totals_[row] += sums_[0][row];
    }
  }

 private:
  static constexpr int step_words = step_depth / per_word;
  /// Independent sums of each row, which hide the latency of an addition.
  static constexpr int chains = std::min(4, 8 * per_word / rows);

  const std::uint32_t* factors_;
  Reals* totals_;
  Reals sums_[chains][rows];
};

/// `a` as `DirectOperands` has it, filled up with zeros to `rows` and to whole steps.
template <class Element>
const std::uint32_t* factors_by_step(const Factor& a, std::int64_t rows) {
  thread_local Scratch scratch;
  const std::int64_t count = rows * round_up(a.columns, step_depth), whole = a.columns / step_depth * step_depth;
  auto* factors = reinterpret_cast<std::byte*>(scratch.reserve(count));
  constexpr std::int64_t size = sizeof(Element);
  std::fill(factors + (a.rows == rows ? whole * rows : 0) * size, factors + count * size, std::byte{0});
  const std::int64_t down = a.column_major ? 1 : a.stride, across = a.column_major ? a.stride : 1;
  for (std::int64_t row = 0; row < a.rows; ++row) {
    const auto* from = static_cast<const Element*>(a.data) + row * down;
    const auto to = [&](std::int64_t k) {
      return factors + ((k / step_depth * rows + row) * step_depth + k % step_depth) * size;
    };
    std::int64_t k = 0;
    for (; across == 1 && k < whole; k += step_depth) std::memcpy(to(k), from + k, step_depth * size);
    for (; k < a.columns; ++k) std::memcpy(to(k), from + k * across, size);
  }
  return reinterpret_cast<const std::uint32_t*>(factors);
}

/// Takes the code for the least power of two of rows that holds `a`'s.
template <class Element, int rows = most_direct_rows>
bool multiply_rows(const Factor& a, const StoredWeights& weights, const Sums& sums, bool add) {
  if constexpr (rows > 1) {
    if (a.rows <= rows / 2) return multiply_rows<Element, rows / 2>(a, weights, sums, add);
  }
  thread_local Scratch scratch;
  const std::int64_t columns = weights.lines.columns, count = rows * round_up(columns, word_lanes);
  float* totals = scratch.reserve(count);
  std::fill_n(totals, count, 0.0F);
  const DirectOperands operands{factors_by_step<Element>(a, rows), reinterpret_cast<Reals*>(totals)};
  if (!read_weights<RunSummer<rows, 4 / sizeof(Element)>>(weights, operands)) return false;
  run_on_lanes([&] {
    for (std::int64_t column = 0; column < columns; column += word_lanes) {
      const std::int64_t live = std::min<std::int64_t>(word_lanes, columns - column);
      for (std::int64_t row = 0; row < a.rows; ++row) {
        const float* from = totals + column * rows + row * word_lanes;
        float* __restrict to = sums.data + row * sums.stride + column;
        for (std::int64_t i = 0; i < live; ++i) to[i] = add ? to[i] + from[i] : from[i];
      }
    }
  });
  return true;
}

}  // namespace

bool multiply_directly(const Factor& a, DType dtype, const OperandBlock& b, const Sums& sums, bool add) {
  const std::optional<StoredWeights> weights = stored_weights(b);
  return weights &&
         (dtype == DType::bfloat16 ? multiply_rows<std::uint16_t> : multiply_rows<float>)(a, *weights, sums, add);
}

}  // namespace gemmsmith::cpu
