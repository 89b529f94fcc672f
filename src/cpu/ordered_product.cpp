#include "cpu/ordered_product.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/scratch.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr int lanes = 8;
using Vector [[gnu::vector_size(lanes * sizeof(float))]] = float;

/// The sums that stay in registers.
constexpr int patch_rows = 4, patch_vectors = 2, patch_columns = patch_vectors * lanes;

struct Elements {
  const float* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  explicit Elements(const Factor& factor)
      : data(static_cast<const float*>(factor.data)),
        row_stride(factor.column_major ? 1 : factor.stride),
        column_stride(factor.column_major ? factor.stride : 1) {}
  const float& at(std::int64_t row, std::int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

/// `count` columns of B from `first` on, as contiguous rows that zeros fill up to a patch's width.
void pack_strip(const Factor& b, std::int64_t first, std::int64_t count, float* __restrict strip) {
  const Elements elements(b);
  if (count < patch_columns) std::fill_n(strip, b.rows * patch_columns, 0.0F);
  for (std::int64_t k = 0; k < b.rows; ++k, strip += patch_columns) {
    if (count == patch_columns && !b.column_major) {
      std::memcpy(strip, &elements.at(k, first), patch_columns * sizeof(float));
    } else {
      for (std::int64_t column = 0; column < count; ++column) strip[column] = elements.at(k, first + column);
    }
  }
}

/// `rows` rows of A from `first` on, times a strip, for `count` columns of `sums`.
template <int rows>
void multiply_patch(const Factor& a, std::int64_t first, const float* strip, std::int64_t count, const Sums& sums,
                    bool add) {
  const Elements elements(a);
  float staged[rows][patch_columns] = {};
  for (int row = 0; row < rows && add; ++row) std::copy_n(sums.data + (first + row) * sums.stride, count, staged[row]);
  Vector totals[rows * patch_vectors];
#pragma GCC unroll 8
  for (int i = 0; i < rows * patch_vectors; ++i)
    std::memcpy(&totals[i], &staged[i / patch_vectors][i % patch_vectors * lanes], sizeof(Vector));
  for (std::int64_t k = 0; k < a.columns; ++k, strip += patch_columns) {
#pragma GCC unroll 8
    for (int i = 0; i < rows * patch_vectors; ++i) {
      Vector right;
      std::memcpy(&right, strip + i % patch_vectors * lanes, sizeof(Vector));
      totals[i] += elements.at(first + i / patch_vectors, k) * right;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows * patch_vectors; ++i)
    std::memcpy(&staged[i / patch_vectors][i % patch_vectors * lanes], &totals[i], sizeof(Vector));
  for (int row = 0; row < rows; ++row) std::copy_n(staged[row], count, sums.data + (first + row) * sums.stride);
}

}  // namespace

void ordered_multiply(const Factor& a, const Factor& b, const Sums& sums, bool add) {
  thread_local Scratch scratch;
  float* strip = scratch.reserve(b.rows * patch_columns);
  epilogue::vectorised([&] {
    for (std::int64_t column = 0; column < b.columns; column += patch_columns) {
      const std::int64_t count = std::min<std::int64_t>(patch_columns, b.columns - column);
      const Sums part{sums.data + column, sums.stride};
      pack_strip(b, column, count, strip);
      std::int64_t row = 0;
      for (; row + patch_rows <= a.rows; row += patch_rows) multiply_patch<patch_rows>(a, row, strip, count, part, add);
      for (; row < a.rows; ++row) multiply_patch<1>(a, row, strip, count, part, add);
    }
  });
}

}  // namespace gemmsmith::cpu
