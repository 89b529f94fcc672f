#include "cuda/plan/operand_copies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "cuda/plan/map_step.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Matrix;

bool is_addressable(const Matrix& matrix, bool column_major) {
  return has_aligned_rows(column_major ? matrix.transposed() : matrix);
}

/// A copy keeps its source's major, as the kernel takes either.
bool is_column_major(const Matrix& matrix) {
  return matrix.columns == 1 ||
         (matrix.row_stride != 0 && std::abs(matrix.row_stride) < std::abs(matrix.column_stride));
}

std::string reason_for_copy(const Matrix& matrix) {
  if (!matrix.slot_aligned || matrix.offset % 16 != 0) return "it does not start on a multiple of 16 bytes";
  if (is_addressable(matrix, true)) return "its parts differ in major";
  if (matrix.column_stride != 1 && matrix.columns > 1) return "neither of its last two axes has stride 1";
  return "its strides are not all positive multiples of 16 bytes";
}

/// The kernel reads all `parts` of an operand in one major. It is the one that needs the fewest copies.
void copy_operand(const std::vector<Matrix*>& parts, problem::Product& product, const Target& target,
                  std::vector<Step>& steps) {
  const auto addressable = [&](bool column_major) {
    return std::ranges::count_if(parts, [&](const Matrix* part) { return is_addressable(*part, column_major); });
  };
  const bool column_major = addressable(true) == addressable(false) ? is_column_major(*parts.front())
                                                                    : addressable(true) > addressable(false);
  for (Matrix* part : parts) {
    if (is_addressable(*part, column_major)) continue;
    const Matrix source = column_major ? part->transposed() : *part;
    const Matrix copy = problem::place_in_workspace(source, product);
    Step& step = steps.emplace_back(map_step(problem::copy_product(product.batch, source, copy), target));
    step.purpose = fmt::format("copy '{}' to the workspace: TMA cannot address it, as {}",
                               part->slot == problem::Slot::a ? "a" : "b", reason_for_copy(source));
    *part = column_major ? copy.transposed() : copy;
  }
}

}  // namespace

std::vector<Step> copy_unaddressable_operands(problem::Product& product, const Target& target) {
  std::vector<Step> steps;
  std::vector<Matrix*> a = {&product.a};
  std::vector<Matrix*> b;
  if (product.rest) a.push_back(&product.rest->a);
  for (std::size_t panel = 0; panel < product.b.size(); ++panel) {
    b.push_back(&product.b[panel]);
    if (product.rest) b.push_back(&product.rest->b[panel]);
  }
  copy_operand(a, product, target, steps);
  copy_operand(b, product, target, steps);
  return steps;
}

}  // namespace gemmsmith::cuda
