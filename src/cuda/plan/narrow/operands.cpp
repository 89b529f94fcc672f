// Which weights `narrow` can read, and how it applies their scales.

#include <algorithm>
#include <numeric>

#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda::narrow {
namespace {

using problem::Matrix;
using problem::Product;

bool is_addressable(const Matrix& lines) {
  const bool packs_along_rows = lines.blocks == problem::Blocks{.columns = packing_of(lines.dtype)};
  return packs_along_rows && has_aligned_rows(problem::as_bits(lines));
}

/// What divides the rows of each block of `matrices`, and the place where each starts.
std::int64_t common_height(const std::vector<Matrix>& matrices) {
  std::int64_t height = 0;
  for (const Matrix& matrix : matrices) {
    if (matrix.row_stride != 0) height = std::gcd(height, std::gcd(matrix.blocks.rows, matrix.blocks.first_row));
  }
  return height;
}

bool is_e2m1(const Product& product) { return product.b.front().dtype == DType::float4_e2m1fn_x2; }

/// Promotion is exact and spares the decoder a multiplication, but takes a second set of sums, and work for each.
bool promotes_scales(const Product& product, const Scales& scales, int tile_rows) {
  if (scales.each_k || scales.granule % 32 != 0) return false;
  if (product.a.dtype == DType::float16 && exceeds_float16(product)) return true;
  if (scales.granule % device::stage_depth != 0) return false;
  // Large blocks of 8-bit weights would lose bits that they have. Under invariance all tiles must round alike.
  return !product.b.front().is_packed() || (!product.batch_invariant && tile_rows <= rows_limit::promote_four_bits);
}

Scaling scaling_of(const Product& product, const Scales& scales, int tile_rows) {
  if (product.b_scales.empty()) return Scaling::none;
  if (promotes_scales(product, scales, tile_rows)) return Scaling::promoted;
  const DType type = product.b_scales.front().dtype;
  if (is_e2m1(product) && type != DType::float8_e4m3fn)
    return type == DType::float8_e8m0fnu ? Scaling::power : Scaling::two_terms;
  return type == product.a.dtype || size_of(type) == 1 ? Scaling::factor : Scaling::two_terms;
}

}  // namespace

std::optional<bool> is_b_k_major(const Product& product) {
  std::vector<Matrix> panels = product.b;
  if (product.rest) panels.insert(panels.end(), product.rest->b.begin(), product.rest->b.end());
  const auto differs = [&](const Matrix& panel) { return panel.fragment_order != panels.front().fragment_order; };
  if (std::ranges::any_of(panels, differs)) return std::nullopt;
  if (std::ranges::all_of(panels, is_addressable, &Matrix::transposed)) return true;
  // Two warps share a run of 32 columns, which must be of one panel.
  const bool has_room = product.b.size() <= 2 || !panels.front().is_packed();
  return has_room && std::ranges::all_of(panels, is_addressable) ? std::optional(false) : std::nullopt;
}

std::optional<Scales> scales_of(const Product& product, int tile_rows) {
  std::vector<Matrix> covers = product.b_scales;
  covers.insert(covers.end(), product.b_zero_points.begin(), product.b_zero_points.end());
  const bool is_across = product.b.front().is_packed() && is_b_k_major(product) == false;
  Scales scales{.each_k = is_across || common_height(covers) % device::slice_depth != 0};
  for (Matrix& cover : covers) cover = scales.each_k ? cover.transposed() : cover;
  scales.granule = common_height(covers);
  if (scales.granule % device::slice_depth != 0) return std::nullopt;
  const auto differs = [](const std::vector<Matrix>& panels) {
    return std::ranges::any_of(panels, [&](const Matrix& panel) { return panel.dtype != panels.front().dtype; });
  };
  if (differs(product.b_scales) || differs(product.b_zero_points)) return std::nullopt;
  scales.scaling = scaling_of(product, scales, tile_rows);
  // Blocks of A's scales that are shorter than a k step have been multiplied in.
  constexpr std::int64_t longest_run = 128;
  if (scales.scaling == Scaling::promoted) scales.promoted_depth = std::gcd(longest_run, scales.granule);
  if (product.a_scales) {
    scales.promoted_depth =
        std::gcd(std::gcd(longest_run, scales.promoted_depth), common_height({product.a_scales->transposed()}));
  }
  return scales.promoted_depth % 32 == 0 ? std::optional(scales) : std::nullopt;
}

std::vector<Step> prepare_range(Product& product, const Request& /*asked*/, const Target& target) {
  const Scaling scaling = scales_of(product)->scaling;
  const bool scales_weights = scaling != Scaling::none && scaling != Scaling::promoted;
  if (product.a.dtype != DType::float16 || !scales_weights || !exceeds_float16(product)) return {};
  return convert_b(product, true, target);
}

}  // namespace gemmsmith::cuda::narrow
