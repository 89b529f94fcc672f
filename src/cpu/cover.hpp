#pragma once

#include <cstdint>
#include <optional>

#include "cpu/block.hpp"

namespace gemmsmith::cpu {

/// Reads a matrix whose tensor has an element per block or two in a byte, or whose rows are gathered, as if it were an
/// ordinary one.
class Cover {
 public:
  /// The `index`-th of the product's batch.
  Cover(const problem::Matrix& matrix, const problem::Product& product, const problem::Bindings& bindings,
        std::int64_t index);

  /// The part that starts at this row and column.
  Cover from(std::int64_t row, std::int64_t column) const;
  bool is_gathered() const { return indices_.has_value(); }
  /// Only if it is not gathered.
  Cover transposed() const;

  const problem::Blocks& blocks() const { return blocks_; }
  DType dtype() const { return tensor_.dtype; }
  bool fragment_order() const { return fragment_order_; }
  /// Whether the tensor has a single row for all.
  bool has_one_row() const { return tensor_.row_stride == 0; }
  /// The tensor's elements behind the first `rows` and `columns`. Only if it is not gathered.
  Block stored(std::int64_t rows, std::int64_t columns) const;

  /// Whether `row` is known to equal the one before it.
  bool repeats_row(std::int64_t row) const { return tensor_row(row) == tensor_row(row - 1); }
  /// Reads `count` elements of a row, from every `step`-th column, as `load` does.
  void load_row(std::int64_t row, std::int64_t count, float* to, int step = 1) const;
  /// The same with integers as floats too.
  void load_real_row(std::int64_t row, std::int64_t count, float* to) const;

 private:
  /// The row of the larger matrix, from the start of the tensor's first block. None for an index that is out of range.
  std::optional<std::int64_t> position_of(std::int64_t row) const;
  std::optional<std::int64_t> tensor_row(std::int64_t row) const;
  void unpack_row(std::int64_t row, std::int64_t count, float* to, int step) const;

  /// Its sizes are the larger matrix's.
  Block tensor_;
  /// Its first row and column may lie beyond the first block.
  problem::Blocks blocks_;
  bool fragment_order_;
  std::optional<Block> indices_;
};

}  // namespace gemmsmith::cpu
