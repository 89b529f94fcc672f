#include "cpu/stored_weights.hpp"

#include <algorithm>

#include "cpu/packed_weights.hpp"
#include "cpu/word_decoders.hpp"

namespace gemmsmith::cpu {
namespace {

std::optional<ScaleTable> table_of(const Cover& scales, std::int64_t depth, std::int64_t columns) {
  thread_local Scratch scratch;
  const problem::Blocks& blocks = scales.blocks();
  const Block stored = scales.stored(depth, columns);
  if (blocks.rows % step_depth != 0 || blocks.first_row % step_depth != 0) return {};
  const std::int64_t rows = stored.rows;
  const ScaleTable table{
      .slabs = Slabs(rows, columns, scratch), .depth = blocks.rows, .skipped = blocks.first_row % blocks.rows};
  const std::optional<Factor> lines = blocks.columns == 1 ? in_place(stored) : std::nullopt;
  if (lines && write_slabs({stored.dtype, *lines, rows}, DType::float32, table.slabs)) return table;
  for (std::int64_t column = 0; column < columns; column += slab_columns) {
    const std::int64_t count = std::min(slab_columns, columns - column);
    for (std::int64_t row = 0; row < rows; ++row) {
      auto* to = reinterpret_cast<float*>(table.slabs.at(row, column));
      scales.from(0, column).load_row(row * table.depth, count, to);
      std::fill(to + count, to + slab_columns, 0.0F);
    }
  }
  return table;
}

/// The block's elements, or its bytes if those hold two k each.
std::optional<Factor> stored_lines(const OperandBlock& b) {
  if (b.sparse) return {};
  if (!b.packed) return in_place(b.values);
  const problem::Blocks& blocks = b.packed->blocks();
  if (blocks.rows != 2 || blocks.first_row % 2 != 0 || b.values.rows % 2 != 0) return {};
  return in_place(b.packed->stored(b.values.rows, b.values.columns));
}

}  // namespace

bool decodes_in_place(const problem::Matrix& b, const problem::Matrix* scales) {
  return (b.row_stride == 1 || b.column_stride == 1) && (!b.is_packed() || b.blocks.rows == 2) &&
         with_decoder(b.dtype, [](const auto&) { return true; }) &&
         (scales == nullptr || scales->blocks.rows % step_depth == 0);
}

std::optional<StoredWeights> stored_weights(const OperandBlock& b) {
  const std::int64_t depth = b.values.rows;
  const std::optional<Factor> lines = stored_lines(b);
  if (!lines) return {};
  if (!b.scales) return StoredWeights{b.values.dtype, *lines, depth};
  // The zeros that fill up a last step would turn an infinite scale into NaN.
  if (depth % step_depth != 0) return {};
  const std::optional<ScaleTable> scales = table_of(*b.scales, depth, b.values.columns);
  if (!scales) return {};
  return StoredWeights{b.values.dtype, *lines, depth, scales};
}

}  // namespace gemmsmith::cpu
