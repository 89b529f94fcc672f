#include "cuda/plan/common/block_scales.hpp"

#include <algorithm>

namespace gemmsmith::cuda {
namespace {

using device::MmaKind;
using problem::Matrix;
using problem::Product;

/// `values` and `scales` have k as their columns.
std::optional<MmaKind> kind_of_operand(const Matrix& values, const Matrix& scales) {
  const bool is_mx = scales.is_mx_scales() && scales.blocks == problem::Blocks{.columns = 32};
  if (values.dtype == DType::float8_e4m3fn || values.dtype == DType::float8_e5m2)
    return is_mx ? std::optional(MmaKind::mxf8f6f4) : std::nullopt;
  if (values.dtype != DType::float4_e2m1fn_x2 || values.fragment_order || values.columns % 2 != 0 ||
      values.blocks != problem::Blocks{.columns = 2})
    return std::nullopt;
  if (is_mx) return MmaKind::mxf4;
  const bool is_nv = scales.dtype == DType::float8_e4m3fn && scales.blocks == problem::Blocks{.columns = 16};
  return is_nv ? std::optional(MmaKind::mxf4nvf4) : std::nullopt;
}

/// Whether each row's scales lie side by side, from a multiple of 4 bytes on.
bool has_whole_words(const Matrix& stored, std::int64_t per_row) {
  const auto is_aligned = [](std::int64_t bytes) { return bytes % 4 == 0; };
  return stored.slot_aligned && is_aligned(stored.offset) && is_aligned(stored.row_stride) &&
         (stored.column_stride == 1 || per_row == 1) && std::ranges::all_of(stored.batch_strides, is_aligned);
}

/// `scales` has k as its columns.
Matrix in_whole_words(const Matrix& scales, std::string_view name, Product& owner, const Target& target,
                      std::vector<Step>& steps) {
  Matrix stored = problem::stored_elements(scales);
  // One scale may stand for a whole row's.
  stored.columns = (scales.columns - 1) / scales.blocks.columns + 1;
  if (has_whole_words(stored, stored.columns)) return scales;
  const Matrix copy = problem::place_in_workspace(stored, owner);
  const Product copying = problem::copy_product(owner.batch, problem::as_bits(stored), problem::as_bits(copy));
  steps.emplace_back(map_step(copying, target)).purpose = fmt::format(
      "copy the scales of '{}' to the workspace, as a line's must be contiguous and start on a multiple of 4 bytes",
      name);
  return problem::covering_like(scales, copy);
}

Matrix as_bytes(const Matrix& values) {
  Matrix bytes = problem::as_bits(values);
  bytes.dtype = DType::float8_e4m3fn;
  return bytes;
}

}  // namespace

std::optional<MmaKind> scaled_kind_of(const Product& product) {
  if (product.scaled_kind) return product.scaled_kind;
  if (!product.a_scales || product.b_scales.empty() || product.is_ragged(problem::Groups::Axis::depth))
    return std::nullopt;
  const std::optional<MmaKind> kind = kind_of_operand(product.a, *product.a_scales);
  for (std::size_t panel = 0; panel < product.b.size(); ++panel) {
    if (kind_of_operand(product.b[panel].transposed(), product.b_scales[panel].transposed()) != kind)
      return std::nullopt;
  }
  return kind;
}

std::vector<Step> leave_scales_to_tensor_cores(Product& product, const Target& target) {
  product.scaled_kind = scaled_kind_of(product);
  std::vector<Step> steps;
  product.a_scales = in_whole_words(product.a_scales.value(), "a", product, target, steps);
  for (Matrix& scales : product.b_scales)
    scales = in_whole_words(scales.transposed(), "b", product, target, steps).transposed();
  if (!product.a.is_packed()) return steps;
  product.depth /= 2;
  product.a = as_bytes(product.a);
  for (Matrix& panel : product.b) panel = as_bytes(panel);
  return steps;
}

}  // namespace gemmsmith::cuda
