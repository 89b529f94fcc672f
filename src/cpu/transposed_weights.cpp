#include "cpu/transposed_weights.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/device/common/nibbles.hpp"

namespace gemmsmith::cpu {
namespace {

/// Whether each vector of columns has one element of each row.
bool suits_vectors(const problem::Blocks& blocks, bool has_one_column) {
  return blocks.rows == 1 &&
         (has_one_column || (blocks.columns % word_lanes == 0 && blocks.first_column % word_lanes == 0));
}

std::optional<LineTable> table_of(const std::optional<Cover>& cover, float neutral, const Block& shape,
                                  Scratch& scratch) {
  if (!cover) return LineTable{&(*scratch.reserve(1) = neutral), 0, endless, 0};
  const problem::Blocks& blocks = cover->blocks();
  const bool has_one_column = cover->transposed().has_one_row();
  if (!suits_vectors(blocks, has_one_column)) return {};
  const Block stored = cover->stored(shape.rows, has_one_column ? 1 : shape.columns);
  float* data = scratch.reserve(stored.rows * stored.columns);
  load_real(stored, data, stored.columns);
  return LineTable{data, stored.columns, has_one_column ? endless : blocks.columns,
                   blocks.first_column % blocks.columns};
}

bool suits_bfloat16(const float* scales, std::int64_t count) {
  return std::all_of(scales, scales + count, [](float scale) {
    return scale == 0 || (std::abs(scale) >= least_scaled_bfloat16 && std::isfinite(scale));
  });
}

}  // namespace

bool decodes_transposed(const problem::Product& product) {
  const problem::Matrix& b = product.b.front();
  const auto suits = [](const problem::Matrix& cover) { return suits_vectors(cover.blocks, cover.column_stride == 0); };
  return product.b_positions.empty() && size_of(b.dtype) == 1 && b.column_stride == 1 && b.blocks.rows == 1 &&
         std::ranges::all_of(product.b_scales, suits) && std::ranges::all_of(product.b_zero_points, suits);
}

std::optional<TransposedWeights> transposed_weights(const OperandBlock& b, DType target) {
  thread_local Scratch for_scales, for_zero_points;
  if (b.sparse || size_of(b.values.dtype) != 1 || b.values.column_stride != 1) return {};
  if (b.packed && (b.packed->blocks().rows != 1 || b.packed->blocks().first_column % device::fragment_run != 0))
    return {};
  const bool fragment_order = b.packed && b.packed->fragment_order();
  // In fragment order, even a part of a run needs all its bytes.
  const std::int64_t columns = round_up(b.values.columns, fragment_order ? device::fragment_run : 1);
  const std::optional<LineTable> scales = table_of(b.scales, 1, b.values, for_scales);
  const std::optional<LineTable> zero_points = table_of(b.zero_points, 0, b.values, for_zero_points);
  if (!scales || !zero_points) return {};
  if (target == DType::bfloat16 && !suits_bfloat16(scales->data, b.values.rows * scales->stride)) return {};
  return TransposedWeights{b.packed ? b.packed->stored(b.values.rows, columns) : b.values, b.values.columns,
                           fragment_order, *scales, *zero_points};
}

}  // namespace gemmsmith::cpu
