#include "cpu/stored_weights.hpp"

#include <algorithm>

#include "cpu/packed_weights.hpp"
#include "cpu/word_decoders.hpp"

namespace gemmsmith::cpu {
namespace {

ScaleTable constant_table(float value, std::int64_t columns, Scratch& scratch) {
  const ScaleTable table{.slabs = Slabs(1, columns, scratch), .depth = endless};
  for (std::int64_t column = 0; column < columns; column += slab_columns)
    std::fill_n(reinterpret_cast<float*>(table.slabs.at(0, column)), slab_columns, value);
  return table;
}

std::optional<ScaleTable> table_of(const Cover& scales, std::int64_t depth, std::int64_t columns, Scratch& scratch) {
  const problem::Blocks& blocks = scales.blocks();
  const bool is_constant = scales.has_one_row();
  const Block stored = scales.stored(is_constant ? 1 : depth, columns);
  if (!is_constant && (blocks.rows % step_depth != 0 || blocks.first_row % step_depth != 0)) return {};
  const std::int64_t rows = stored.rows;
  const ScaleTable table{.slabs = Slabs(rows, columns, scratch),
                         .depth = is_constant ? endless : blocks.rows,
                         .skipped = blocks.first_row % blocks.rows};
  const std::optional<Factor> lines = blocks.columns == 1 ? in_place(stored) : std::nullopt;
  if (lines && write_slabs({stored.dtype, *lines, rows}, DType::float32, table.slabs)) return table;
  for (std::int64_t column = 0; column < columns; column += slab_columns) {
    const std::int64_t count = std::min(slab_columns, columns - column);
    for (std::int64_t row = 0; row < rows; ++row) {
      auto* to = reinterpret_cast<float*>(table.slabs.at(row, column));
      scales.from(0, column).load_real_row(row * table.depth, count, to);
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
  const std::int64_t unit = b.packed->fragment_order() ? device::fragment_run : 2;
  if (blocks.rows != 2 || blocks.first_row % unit != 0 || b.values.rows % unit != 0) return {};
  const std::optional<Factor> lines = in_place(b.packed->stored(b.values.rows, b.values.columns));
  return lines && b.packed->fragment_order() && !lines->column_major ? std::nullopt : lines;
}

}  // namespace

bool fits_bfloat16(DType values, std::optional<DType> scales) {
  if (values == DType::nf4_x2 || (values != DType::bfloat16 && size_of(values) > 1)) return false;
  return !scales || scales == DType::float8_e8m0fnu || (values == DType::float4_e2m1fn_x2 && size_of(*scales) == 1);
}

bool decodes_in_place(const problem::Product& product) {
  const problem::Matrix& b = product.b.front();
  const auto suits_steps = [](const problem::Matrix& cover) {
    return cover.row_stride == 0 || cover.blocks.rows % step_depth == 0;
  };
  return product.b_positions.empty() && (b.row_stride == 1 || (b.column_stride == 1 && !b.fragment_order)) &&
         (!b.is_packed() || b.blocks.rows == 2) && with_decoder(b.dtype, [](const auto&) { return true; }) &&
         std::ranges::all_of(product.b_scales, suits_steps) && std::ranges::all_of(product.b_zero_points, suits_steps);
}

std::optional<StoredWeights> stored_weights(const OperandBlock& b) {
  thread_local Scratch for_scales, for_zero_points;
  const std::int64_t depth = b.values.rows, columns = b.values.columns;
  const std::optional<Factor> lines = stored_lines(b);
  if (!lines) return {};
  StoredWeights weights{b.values.dtype, *lines, depth};
  weights.fragment_order = b.packed && b.packed->fragment_order();
  const bool is_inexact =
      b.zero_points ||
      (b.packed && !fits_bfloat16(b.values.dtype, b.scales ? std::optional(b.scales->dtype()) : std::nullopt));
  if (!b.scales && !is_inexact) return weights;
  // The zeros that fill up a last step would turn an infinite scale into NaN.
  if (depth % step_depth != 0) return {};
  weights.scales = b.scales ? table_of(*b.scales, depth, columns, for_scales) : constant_table(1, columns, for_scales);
  if (!weights.scales) return {};
  if (!is_inexact) return weights;
  weights.zero_points = b.zero_points ? table_of(*b.zero_points, depth, columns, for_zero_points)
                                      : constant_table(0, columns, for_zero_points);
  return weights.zero_points ? std::optional(weights) : std::nullopt;
}

}  // namespace gemmsmith::cpu
