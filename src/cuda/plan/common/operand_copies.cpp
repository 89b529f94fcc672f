#include "cuda/plan/common/operand_copies.hpp"

#include <algorithm>
#include <optional>

namespace gemmsmith::cuda {
namespace {

using problem::as_bits;
using problem::Matrix;
using problem::Product;
using Axis = problem::Groups::Axis;

Matrix in_major(const Matrix& matrix, bool column_major) { return column_major ? matrix.transposed() : matrix; }

bool is_addressable(const Matrix& matrix, bool column_major) {
  return has_aligned_rows(in_major(matrix, column_major));
}

std::vector<Matrix*> parts_of_a(Product& product) {
  if (product.rest) return {&product.a, &product.rest->a};
  return {&product.a};
}

std::string reason_for_copy(const Matrix& matrix, bool is_ragged, bool only_k_major) {
  if (size_of(matrix.dtype) == 1 && matrix.is_column_major())
    return "8-bit operands must be contiguous along K, so it is transposed";
  if (matrix.dtype == DType::float32 && only_k_major && is_addressable(matrix, true))
    return "Hopper needs it to be contiguous along K for tf32";
  if (!matrix.slot_aligned || matrix.offset % 16 != 0) return "it does not start on a multiple of 16 bytes";
  if (is_addressable(matrix, true))
    return is_ragged ? "it is contiguous along the ragged axis" : "its parts differ in major";
  if (matrix.column_stride != 1 && matrix.columns > 1) return "neither of its last two axes has stride 1";
  return "its strides are not all positive multiples of 16 bytes";
}

/// The major that needs the fewest copies. A copy otherwise keeps its source's, as the kernel takes either.
bool prefers_column_major(const std::vector<Matrix*>& parts) {
  const auto addressable = [&](bool column_major) {
    return std::ranges::count_if(parts, [&](const Matrix* part) { return is_addressable(*part, column_major); });
  };
  if (addressable(true) != addressable(false)) return addressable(true) > addressable(false);
  return parts.front()->columns == 1 || parts.front()->is_column_major();
}

/// The kernel reads all `parts` of an operand in one major, which a ragged axis may decide.
void copy_operand(std::string_view name, const std::vector<Matrix*>& parts, std::optional<bool> needs_column_major,
                  bool only_k_major, Product& product, const Target& target, std::vector<Step>& steps) {
  const bool column_major = needs_column_major.value_or(prefers_column_major(parts));
  for (Matrix* part : parts) {
    if (is_addressable(*part, column_major)) continue;
    const Matrix source = in_major(*part, column_major);
    const Matrix copy = problem::place_in_workspace(source, product);
    Step& step =
        steps.emplace_back(map_step(problem::copy_product(product.batch, as_bits(source), as_bits(copy)), target));
    step.purpose = fmt::format("copy '{}' to the workspace: the kernel cannot address it, as {}", name,
                               reason_for_copy(source, needs_column_major.has_value(), only_k_major));
    *part = in_major(copy, column_major);
  }
}

}  // namespace

bool loader_can_gather(const Product& product) {
  const Matrix lines = in_major(product.a, product.is_ragged(Axis::depth));
  const int size = size_of(lines.dtype);
  return !product.rest && has_aligned_rows(lines) && lines.columns * size % 16 == 0 &&
         lines.row_stride * size <= UINT32_MAX;
}

std::vector<Step> copy_gathered_operand(Product& product, const Target& target) {
  const bool along_k = product.is_ragged(Axis::depth);
  const Matrix indices = product.gather.value_or(Matrix());
  product.a.gathered = false;
  // Scales still go by the indices.
  if (!(product.a_scales && product.a_scales->gathered) && std::ranges::none_of(product.inputs, &Matrix::gathered))
    product.gather.reset();
  std::vector<Step> steps;
  for (Matrix* part : parts_of_a(product)) {
    const Matrix source = in_major(*part, along_k);
    Matrix gathered = source;
    gathered.rows = indices.rows;
    gathered = problem::place_in_workspace(gathered, product);
    const Product copy =
        problem::row_sum_product(product.batch, {as_bits(source), indices}, as_bits(gathered), product.groups);
    steps.emplace_back(map_step(copy, target)).purpose = "gather 'a' into the workspace";
    *part = in_major(gathered, along_k);
  }
  return steps;
}

std::vector<Step> copy_unaddressable_operands(Product& product, KMajors needed, const Target& target) {
  const bool along_k = cuts_steps(product);
  const auto major = [](bool is_fixed, bool column_major) {
    return is_fixed ? std::optional(column_major) : std::nullopt;
  };
  const bool b_k_major = needed.b || !product.b_positions.empty();
  std::vector<Step> steps;
  copy_operand("a", parts_of_a(product),
               major(product.groups || gathers(product) || needed.a || product.a_positions, along_k), needed.a, product,
               target, steps);
  if (!expands(product))
    copy_operand("b", parts_of_b(product), major(along_k || b_k_major, b_k_major), needed.b, product, target, steps);
  return steps;
}

}  // namespace gemmsmith::cuda
