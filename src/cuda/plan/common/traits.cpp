#include "cuda/plan/common/traits.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"

namespace gemmsmith::cuda {

using Axis = problem::Groups::Axis;
using problem::Product;

Sizes sizes_of(const Product& product) {
  Sizes sizes{product.matrices(), product.rows, product.width * product.epilogue.acc_lanes, product.depth};
  if (product.is_ragged(Axis::depth)) sizes.depth = ceil_div(sizes.depth, sizes.batch);
  if (product.is_ragged(Axis::rows)) {
    sizes.batch = std::min(sizes.batch, sizes.rows);
    sizes.rows = ceil_div(sizes.rows, sizes.batch);
  }
  return sizes;
}

device::Ragged ragged_axis(const Product& product) {
  if (!product.groups) return device::Ragged::none;
  if (product.is_ragged(Axis::rows)) return device::Ragged::rows;
  return product.is_ragged(Axis::depth) ? device::Ragged::depth : device::Ragged::pieces;
}

std::int64_t k_step_count(const Product& product) {
  const int depth = stage_depth_of(product);
  if (!product.rest) return ceil_div(product.depth, depth);
  return ceil_div(product.a.columns, depth) + ceil_div(product.rest->a.columns, depth);
}

std::vector<problem::Segment> segments_of(const Product& product) {
  std::vector<problem::Segment> segments = {{product.a, product.b}};
  if (product.rest) segments.push_back(*product.rest);
  return segments;
}

std::vector<problem::Matrix*> parts_of_b(Product& product) {
  std::vector<problem::Matrix*> parts;
  for (std::size_t panel = 0; panel < product.b.size(); ++panel) {
    parts.push_back(&product.b[panel]);
    if (product.rest) parts.push_back(&product.rest->b[panel]);
  }
  return parts;
}

KMajors k_majors(const Product& product) {
  // A copy can start at any line, but not anywhere within one, so lines never run along a ragged axis.
  bool a_k_major = !cuts_steps(product);
  bool b_k_major = a_k_major;
  for (const auto& [a, b] : segments_of(product)) {
    a_k_major = a_k_major && has_aligned_rows(a);
    for (const problem::Matrix& panel : b)
      b_k_major = b_k_major && (expands(product) ? has_whole_packets : has_aligned_rows)(panel.transposed());
  }
  return {a_k_major, b_k_major};
}

bool is_invariant(int tile_columns, const Product& product) {
  const int columns = 128 * (is_quantizing(product) ? product.epilogue.acc_lanes : 1);
  return tile_columns == columns || std::ranges::none_of(product.epilogue.stores, &epilogue::Store::across_columns);
}

bool reduces_rows(const Product& product) {
  return std::ranges::any_of(product.epilogue.stores, &epilogue::Store::across_rows);
}

bool is_quantizing(const Product& product) {
  return std::ranges::any_of(product.epilogue.stores,
                             [](const epilogue::Store& store) { return store.quantizing.has_value(); });
}

int batch_rank(const Product& product) {
  if (product.has_listed_batch()) return 1;
  return product.batch.empty() ? 0 : device::batch_axes;
}

bool is_plain(const problem::Matrix& matrix) { return !matrix.gathered && matrix.blocks == problem::Blocks(); }

bool has_aligned_rows(const problem::Matrix& matrix) {
  const auto is_aligned = [&](std::int64_t stride) {
    const std::int64_t bytes = stride * size_of(matrix.dtype);
    return bytes >= 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40;
  };
  return matrix.slot_aligned && matrix.offset % 16 == 0 && (matrix.column_stride == 1 || matrix.columns == 1) &&
         (matrix.rows == 1 || (matrix.row_stride != 0 && is_aligned(matrix.row_stride))) &&
         std::ranges::all_of(matrix.batch_strides, is_aligned);
}

}  // namespace gemmsmith::cuda
