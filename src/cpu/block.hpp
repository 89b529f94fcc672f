#pragma once

// Rectangles of a caller's tensor, and their conversion to and from the 32-bit elements that the CPU computes in.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Consecutive rows, columns or values of k.
struct Range {
  std::int64_t first = 0;
  std::int64_t size = 0;

  std::int64_t end() const { return first + size; }
  /// The part that starts at `start` and has at most `limit` elements.
  Range piece(std::int64_t start, std::int64_t limit) const { return {start, std::min(limit, end() - start)}; }
};

/// Strides count elements, and may be zero or negative.
struct Block {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  Block part(Range some_rows, Range some_columns) const;
  /// Every `lanes`-th column, from column `index`.
  Block lane(int index, int lanes) const;
  Block transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  /// Whether memory is best walked down the columns.
  bool column_major() const;
  /// An element of a block of int32 or int64.
  std::int64_t integer_at(std::int64_t row, std::int64_t column) const;
};

/// The whole of one matrix of `matrix`: the `index`-th of `batch`, in row-major order.
Block block_of(const problem::Matrix& matrix, const problem::Bindings& bindings, const Dims& batch, std::int64_t index);

constexpr std::int32_t saturated(std::int64_t value) {
  return static_cast<std::int32_t>(std::clamp<std::int64_t>(value, INT32_MIN, INT32_MAX));
}

/// Starts to bring a block into the cache, if its lines have no gaps.
void prefetch(const Block& block);

/// Reads `block` into rows that are `stride` elements apart: floats as float, integers and booleans as int32.
void load(const Block& block, void* to, std::int64_t stride);
/// The same for a block of floats or integers, all as float.
void load_real(const Block& block, float* to, std::int64_t stride);
/// The inverse of `load`, rounding to nearest. There are no 64-bit outputs.
void store(const Block& block, void* from, std::int64_t stride);
/// Stores zeros.
void clear(const Block& block);

}  // namespace gemmsmith::cpu
