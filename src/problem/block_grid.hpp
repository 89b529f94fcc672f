#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// A quantization as the back ends walk it: along the lines of its source, which they call rows.
struct BlockGrid {
  struct Axis {
    /// `stride` is that of the scales.
    Axis(std::int64_t length, std::int64_t block, std::int64_t stride)
        : extent(length),
          size(std::max<std::int64_t>(stride == 0 ? length : std::min(block, length), 1)),
          count(stride == 0 ? 1 : ceil_div(length, size)) {}

    /// The elements of the axis and of a block, and the number of blocks.
    std::int64_t extent, size, count;
  };

  explicit BlockGrid(const Quantization& quantization)
      : is_transposed(quantization.source.rows > 1 &&
                      (quantization.source.columns == 1 || quantization.source.is_column_major())),
        source(oriented(quantization.source)),
        values(oriented(quantization.values)),
        scales(oriented(quantization.scales)),
        zero_points(quantization.zero_points ? std::optional(oriented(*quantization.zero_points)) : std::nullopt),
        rows(source.rows, scales.blocks.rows, scales.row_stride),
        columns(source.columns, scales.blocks.columns, scales.column_stride) {}

  /// If so, ragged rows have become columns.
  bool is_transposed;
  Matrix source, values, scales;
  std::optional<Matrix> zero_points;
  Axis rows, columns;

 private:
  Matrix oriented(const Matrix& matrix) const { return is_transposed ? matrix.transposed() : matrix; }
};

}  // namespace gemmsmith::problem
