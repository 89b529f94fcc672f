#include "problem/operands.hpp"

#include <utility>

namespace gemmsmith::problem {
namespace {

bool joins_columns(const Operand& b) {
  const Operand::Continuation* rest = b.continuation();
  return rest != nullptr && (rest->axis == -1 || rest->axis == rest->values.shape.size() - 1);
}

/// Cuts `b` into `count` panels, and adds them to `panels`.
void add_panels(const Matrix& b, int count, std::vector<Matrix>& panels) {
  const std::int64_t columns = b.columns / count;
  for (int panel = 0; panel < count; ++panel) panels.push_back(columns_of(b, panel * columns, columns));
}

/// Copies two weights side by side into the workspace, and returns the whole.
Matrix join_in_workspace(Product& product, const Matrix& left, const Matrix& right, std::vector<Product>& copies) {
  Matrix whole = left.transposed();
  whole.rows += right.columns;
  for (int axis = 0; axis < product.batch.size(); ++axis) whole.batch_strides[axis] |= right.batch_strides[axis];
  whole = place_in_workspace(whole, product).transposed();
  for (const auto& [part, first] : {std::pair(left, std::int64_t{0}), std::pair(right, left.columns)}) {
    if (part.rows * part.columns == 0) continue;
    copies.push_back(copy_product(product.batch, part, columns_of(whole, first, part.columns)));
  }
  return whole;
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
  matrix.offset += first * matrix.column_stride * size_of(matrix.dtype);
  matrix.columns = count;
  if (count == 1) matrix.column_stride = 0;
  return matrix;
}

bool comes_in_halves(const Operand& b) {
  return joins_columns(b) && b.values().shape[-1] == b.continuation()->values.shape[-1];
}

std::optional<Groups> groups_of(const Arguments& arguments, const Shapes& shapes) {
  if (!shapes.ragged) return std::nullopt;
  const TensorView& offsets = arguments.offsets ? *arguments.offsets : *arguments.k_offsets;
  return Groups{*shapes.ragged, column_of(offsets, Slot::offsets, shapes.batch),
                arguments.offsets ? shapes.m : shapes.k};
}

std::vector<Product> place_operands(Product& product, const Arguments& arguments, const Shapes& shapes) {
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
  std::vector<Product> copies;
  if (comes_in_halves(arguments.b) && panels > 1) {
    add_panels(first, panels / 2, product.b);
    add_panels(second, panels / 2, product.b);
  } else if (joins_columns(arguments.b)) {
    add_panels(join_in_workspace(product, first, second, copies), panels, product.b);
  } else if (first.rows == 0 || second.rows == 0) {
    add_panels(first.rows == 0 ? second : first, panels, product.b);
  } else if (product.is_ragged(Groups::Axis::depth)) {
    add_panels(join_in_workspace(product, first.transposed(), second.transposed(), copies).transposed(), panels,
               product.b);
  } else {
    const Matrix a = product.a;
    product.a = columns_of(a, 0, first.rows);
    add_panels(first, panels, product.b);
    add_panels(second, panels, product.rest.emplace(Segment{columns_of(a, first.rows, second.rows), {}}).b);
  }
  return copies;
}

}  // namespace gemmsmith::problem
