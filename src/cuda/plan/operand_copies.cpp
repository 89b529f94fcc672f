#include "cuda/plan/operand_copies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "cuda/plan/map_step.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Matrix;

bool is_addressable(const Matrix& matrix) { return has_aligned_rows(matrix) || has_aligned_rows(matrix.transposed()); }

/// A copy keeps its source's major, as the kernel takes either.
bool is_column_major(const Matrix& matrix) {
  return matrix.columns == 1 ||
         (matrix.row_stride != 0 && std::abs(matrix.row_stride) < std::abs(matrix.column_stride));
}

std::string reason_for_copy(const Matrix& matrix) {
  if (!matrix.slot_aligned || matrix.offset % 16 != 0) return "it does not start on a multiple of 16 bytes";
  if (matrix.column_stride != 1 && matrix.columns > 1) return "neither of its last two axes has stride 1";
  return "its strides are not all positive multiples of 16 bytes";
}

/// `source` with rows of whole cache lines, at `offset` in the workspace. Its broadcast batch axes stay broadcast.
Matrix place_copy(const Matrix& source, const Dims& batch, std::size_t& offset) {
  const int size = size_of(source.dtype);
  const std::int64_t row_bytes = source.columns * size;
  const std::int64_t pitch = round_up(row_bytes, row_bytes >= 512 ? 128 : 16) / size;
  Matrix copy = source;
  copy.slot = problem::Slot::workspace;
  copy.slot_aligned = true;
  copy.offset = static_cast<std::int64_t>(offset);
  copy.row_stride = source.rows > 1 ? pitch : 0;
  copy.column_stride = source.columns > 1 ? 1 : 0;
  std::int64_t elements = source.rows * pitch;
  for (int axis = batch.size() - 1; axis >= 0; --axis) {
    if (source.batch_strides[axis] == 0) continue;
    copy.batch_strides[axis] = elements;
    elements *= batch[axis];
  }
  offset += round_up(elements * size, 256);
  return copy;
}

void copy_operand(Matrix& operand, const Dims& batch, const Target& target, OperandCopies& copies) {
  const bool column_major = is_column_major(operand);
  const Matrix source = column_major ? operand.transposed() : operand;
  const Matrix copy = place_copy(source, batch, copies.workspace_bytes);
  Dims distinct = batch;
  for (int axis = 0; axis < batch.size(); ++axis) {
    if (source.batch_strides[axis] == 0) distinct[axis] = 1;
  }
  Step& step = copies.steps.emplace_back(copy_step(source, copy, distinct, target));
  step.purpose = fmt::format("copy '{}' to the workspace: TMA cannot address it, as {}",
                             operand.slot == problem::Slot::a ? "a" : "b", reason_for_copy(source));
  operand = column_major ? copy.transposed() : copy;
}

}  // namespace

OperandCopies copy_unaddressable_operands(problem::Product& product, const Target& target) {
  OperandCopies copies;
  if (!is_addressable(product.a)) copy_operand(product.a, product.batch, target, copies);
  for (Matrix& panel : product.b) {
    if (!is_addressable(panel)) copy_operand(panel, product.batch, target, copies);
  }
  return copies;
}

}  // namespace gemmsmith::cuda
