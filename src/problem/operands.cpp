#include "problem/operands.hpp"

#include <utility>

namespace gemmsmith::problem {
namespace {

/// Joins two weights in the workspace, and returns the whole, which is contiguous along k unless it is joined along a
/// ragged k.
Matrix join_in_workspace(Product& product, Matrix first, Matrix second, bool along_k,
                         std::vector<Preparation>& copies) {
  if (along_k) {
    first = first.transposed();
    second = second.transposed();
  }
  Matrix whole = first;
  whole.columns += second.columns;
  vary_with(whole, second);
  const bool keeps_major = along_k && !product.is_ragged(Groups::Axis::depth);
  whole =
      keeps_major ? place_in_workspace(whole, product) : place_in_workspace(whole.transposed(), product).transposed();
  copy_side_by_side(
      product.batch, as_bits(first), as_bits(second), as_bits(whole),
      along_k ? "copy a part of 'b' to the workspace: a group, or a block of a's scales, may span both"
              : "copy a part of 'b' to the workspace: the parts differ in width, or the product is split in pairs",
      copies);
  return along_k ? whole.transposed() : whole;
}

Matrix column_of(const TensorView& vector, int slot, const Dims& batch) {
  const std::int64_t size = vector.shape[0];
  return matrix_of(vector, slot, {{}, {}, size, 1, size > 1 ? vector.strides[0] : 0, 0}, batch);
}

/// Sets the depth too, since a gather with nothing to pick from leaves nothing to multiply.
void place_indices(Product& product, const Arguments& arguments, const Shapes& shapes) {
  const bool has_no_source = arguments.gather && (arguments.k_offsets ? product.a.columns : product.a.rows) == 0;
  product.depth = has_no_source ? 0 : shapes.k;
  if (arguments.offsets || product.depth > 0) product.groups = groups_of(arguments, shapes);
  if (!arguments.gather) return;
  if (product.depth > 0) {
    product.gather = column_of(*arguments.gather, Slot::gather, shapes.batch);
  } else {
    product.a = matrix_of(arguments.a.values(), Slot::a, {{}, {}, shapes.m, 0}, shapes.batch);
  }
}

}  // namespace

Matrix matrix_of(const TensorView& tensor, int slot, const Axes& axes, const Dims& batch) {
  Matrix matrix{slot, 0, tensor.dtype, axes.rows, axes.columns, axes.row_stride, axes.column_stride};
  for (int axis = -batch.size(); axis < 0; ++axis) {
    matrix.batch_strides.push_back(-axis <= axes.batch.size() ? axes.batch_strides[axis] : 0);
  }
  matrix.slot_aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
  return matrix;
}

Matrix columns_of(Matrix matrix, std::int64_t first, std::int64_t count) {
  Blocks& blocks = matrix.blocks;
  matrix.offset += (blocks.first_column + first) / blocks.columns * matrix.column_stride * size_of(matrix.dtype);
  blocks.first_column = (blocks.first_column + first) % blocks.columns;
  matrix.columns = count;
  if (count == 1) {
    matrix.column_stride = 0;
    blocks = {blocks.rows, 1, blocks.first_row, 0};
  }
  return matrix;
}

Matrix port_matrix(Matrix matrix, const epilogue::Port& port, const Product& product) {
  matrix.rows = product.rows;
  return columns_of(matrix, port.first * product.width, port.lanes * product.width);
}

bool joins_columns(const Operand& b) {
  const Operand::Continuation* rest = b.continuation();
  return rest != nullptr && (rest->axis == -1 || rest->axis == rest->values.shape.size() - 1);
}

void add_panels(const Matrix& b, int count, std::vector<Matrix>& panels) {
  const std::int64_t columns = b.columns / count;
  for (int panel = 0; panel < count; ++panel) panels.push_back(columns_of(b, panel * columns, columns));
}

bool comes_in_halves(const Operand& b) {
  return joins_columns(b) && b.values().shape[-1] == b.continuation()->values.shape[-1];
}

void copy_side_by_side(const Dims& batch, const Matrix& left, const Matrix& right, const Matrix& whole,
                       std::string_view purpose, std::vector<Preparation>& preparations) {
  for (const auto& [part, first] : {std::pair(left, std::int64_t{0}), std::pair(right, left.columns)}) {
    if (whole.rows * part.columns == 0) continue;
    preparations.push_back({copy_product(batch, part, columns_of(whole, first, part.columns)), purpose});
  }
}

std::optional<Groups> groups_of(const Arguments& arguments, const Shapes& shapes) {
  if (!shapes.ragged) return std::nullopt;
  const TensorView& offsets = arguments.offsets ? *arguments.offsets : *arguments.k_offsets;
  return Groups{*shapes.ragged, column_of(offsets, Slot::offsets, shapes.batch),
                arguments.offsets ? shapes.m : shapes.k};
}

std::vector<Preparation> place_operands(Product& product, const Arguments& arguments, const Shapes& shapes) {
  const auto weight = [&](const TensorView& part, int slot) {
    Matrix matrix = matrix_of(part, slot, shapes.axes_of_b(part), shapes.batch);
    if (product.depth == 0) matrix.rows = 0;
    return matrix;
  };
  const int panels = product.epilogue.acc_interleaved ? 1 : product.epilogue.acc_lanes;
  product.a = matrix_of(arguments.a.values(), Slot::a, shapes.axes_of_a(arguments.a.values()), shapes.batch);
  place_indices(product, arguments, shapes);
  const Matrix first = weight(arguments.b.values(), Slot::b);
  if (arguments.b.continuation() == nullptr || !product.has_positions()) {
    add_panels(first, panels, product.b);
    return {};
  }

  const Matrix second = weight(arguments.b.continuation()->values, Slot::rest_of_b);
  std::vector<Preparation> copies;
  if (comes_in_halves(arguments.b) && panels > 1) {
    add_panels(first, panels / 2, product.b);
    add_panels(second, panels / 2, product.b);
  } else if (joins_columns(arguments.b)) {
    add_panels(join_in_workspace(product, first, second, /*along_k=*/false, copies), panels, product.b);
  } else if (first.rows == 0 || second.rows == 0) {
    add_panels(first.rows == 0 ? second : first, panels, product.b);
  } else if (product.is_ragged(Groups::Axis::depth) || shapes.scales_along_k) {
    add_panels(join_in_workspace(product, first, second, /*along_k=*/true, copies), panels, product.b);
  } else {
    const Matrix a = product.a;
    product.a = columns_of(a, 0, first.rows);
    add_panels(first, panels, product.b);
    add_panels(second, panels, product.rest.emplace(Segment{columns_of(a, first.rows, second.rows), {}}).b);
  }
  return copies;
}

}  // namespace gemmsmith::problem
