#include "problem/product.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/arithmetic.hpp"

namespace gemmsmith::problem {
namespace {

using Kind = epilogue::Instruction::Kind;

/// Every matrix that has a row for each of the product's rows.
std::vector<Matrix*> row_wise_matrices(Product& product) {
  std::vector<Matrix*> matrices = {&product.a};
  for (Matrix& matrix : product.inputs) matrices.push_back(&matrix);
  for (Matrix& matrix : product.outputs) matrices.push_back(&matrix);
  return matrices;
}

std::vector<Matrix*> all_matrices(Product& product) {
  std::vector<Matrix*> matrices = row_wise_matrices(product);
  for (Matrix& matrix : product.b) matrices.push_back(&matrix);
  return matrices;
}

Dims without(const Dims& dims, int axis) {
  Dims result;
  for (int i = 0; i < dims.size(); ++i) {
    if (i != axis) result.push_back(dims[i]);
  }
  return result;
}

void drop_axis(Product& product, int axis) {
  product.batch = without(product.batch, axis);
  for (Matrix* matrix : all_matrices(product)) matrix->batch_strides = without(matrix->batch_strides, axis);
}

/// Makes `axis` part of the next one, if it continues that one in every matrix.
bool merge_into_next(Product& product, int axis) {
  const int next = axis + 1;
  if (next == product.batch.size() || product.batch[axis] * product.batch[next] > INT32_MAX) return false;
  const auto continues = [&](const Matrix* matrix) {
    return matrix->batch_strides[axis] == matrix->batch_strides[next] * product.batch[next];
  };
  if (!std::ranges::all_of(all_matrices(product), continues)) return false;
  product.batch[next] *= product.batch[axis];
  return true;
}

/// Makes `axis` part of the rows, if B is shared along it and it continues the rows of everything else.
bool merge_into_rows(Product& product, int axis) {
  const std::int64_t rows = product.rows * product.batch[axis];
  const bool shares_b = std::ranges::all_of(product.b, [&](const Matrix& b) { return b.batch_strides[axis] == 0; });
  if (!shares_b || rows > INT32_MAX || product.epilogue.uses(Kind::row)) return false;
  const std::vector<Matrix*> matrices = row_wise_matrices(product);
  const auto continues = [&](const Matrix* matrix) {
    return matrix->batch_strides[axis] == matrix->row_stride * product.rows;
  };
  if (product.rows > 1 && !std::ranges::all_of(matrices, continues)) return false;
  for (Matrix* matrix : matrices) {
    if (product.rows == 1) matrix->row_stride = matrix->batch_strides[axis];
    matrix->rows = rows;
  }
  product.rows = rows;
  return true;
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix result = *this;
  std::swap(result.rows, result.columns);
  std::swap(result.row_stride, result.column_stride);
  return result;
}

bool Product::empty() const { return rows == 0 || width == 0 || element_count(batch) == 0; }

Product with_merged_batch(Product product) {
  if (product.empty()) return product;
  for (int axis = product.batch.size() - 1; axis >= 0; --axis) {
    if (product.batch[axis] == 1 || merge_into_rows(product, axis) || merge_into_next(product, axis)) {
      drop_axis(product, axis);
    }
  }
  return product;
}

bool can_transpose(const Product& product) {
  const epilogue::Program& program = product.epilogue;
  return program.acc_lanes == 1 && !program.uses(Kind::width) &&
         std::ranges::all_of(program.inputs, [](const epilogue::Port& port) { return port.lanes == 1; }) &&
         std::ranges::all_of(program.stores, [](const epilogue::Store& store) { return store.port.lanes == 1; });
}

Product transposed(const Product& product) {
  Product result = product;
  std::swap(result.rows, result.width);
  std::swap(result.a, result.b.front());
  for (Matrix* matrix : all_matrices(result)) *matrix = matrix->transposed();
  for (epilogue::Instruction& instruction : result.epilogue.code) {
    if (instruction.kind == Kind::row || instruction.kind == Kind::column) {
      instruction.kind = instruction.kind == Kind::row ? Kind::column : Kind::row;
    }
  }
  return result;
}

bool outputs_are_column_major(const Product& product) {
  return std::ranges::all_of(product.outputs, [](const Matrix& output) {
    return output.rows > 1 && std::abs(output.row_stride) < std::abs(output.column_stride);
  });
}

}  // namespace gemmsmith::problem
