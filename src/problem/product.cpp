#include "problem/product.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/arithmetic.hpp"
#include "epilogue/builder.hpp"

namespace gemmsmith::problem {
namespace {

using Kind = epilogue::Instruction::Kind;

/// Every matrix that has a row for each of the product's rows.
std::vector<Matrix*> row_wise_matrices(Product& product) {
  std::vector<Matrix*> matrices = {&product.a};
  if (product.rest) matrices.push_back(&product.rest->a);
  if (product.a_scales) matrices.push_back(&*product.a_scales);
  for (std::vector<Matrix>* list : {&product.inputs, &product.outputs, &product.initials, &product.output_scales}) {
    for (Matrix& matrix : *list) matrices.push_back(&matrix);
  }
  return matrices;
}

std::vector<Matrix*> panels_of(Product& product) {
  std::vector<Matrix*> panels;
  for (std::size_t i = 0; i < product.b.size(); ++i) {
    panels.push_back(&product.b[i]);
    if (product.rest) panels.push_back(&product.rest->b[i]);
  }
  for (Matrix& scales : product.b_scales) panels.push_back(&scales);
  for (Matrix& zero_points : product.b_zero_points) panels.push_back(&zero_points);
  for (Matrix& positions : product.b_positions) panels.push_back(&positions);
  return panels;
}

void mark_reduced_axes(Product& product) {
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    epilogue::Store& store = product.epilogue.stores[i];
    const Matrix& output = product.outputs[i];
    if (!product.is_ragged(Groups::Axis::rows)) store.across_rows = output.row_stride == 0 && output.rows != 1;
    store.across_columns = output.column_stride == 0 && output.columns != 1;
  }
}

/// All but the offsets and the picks, since the batch of a product that has either never changes.
std::vector<Matrix*> all_matrices(Product& product) {
  std::vector<Matrix*> matrices = row_wise_matrices(product);
  for (Matrix* panel : panels_of(product)) matrices.push_back(panel);
  if (product.a_positions) matrices.push_back(&*product.a_positions);
  if (product.gather) matrices.push_back(&*product.gather);
  if (product.row_sum) {
    matrices.insert(matrices.end(), {&product.row_sum->source, &product.row_sum->indices});
    if (product.row_sum->weights) matrices.push_back(&*product.row_sum->weights);
  }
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
  if (product.gather || product.row_sum || product.a_positions) return false;
  const std::int64_t rows = product.rows * product.batch[axis];
  const bool shares_b =
      std::ranges::all_of(panels_of(product), [&](const Matrix* b) { return b->batch_strides[axis] == 0; });
  if (!shares_b || rows > INT32_MAX || product.epilogue.uses(Kind::row)) return false;
  const std::vector<Matrix*> matrices = row_wise_matrices(product);
  const auto continues = [&](const Matrix* matrix) {
    return matrix->blocks.rows == 1 &&
           (product.rows == 1 || matrix->batch_strides[axis] == matrix->row_stride * product.rows);
  };
  if (!std::ranges::all_of(matrices, continues)) return false;
  for (Matrix* matrix : matrices) {
    if (product.rows == 1) matrix->row_stride = matrix->batch_strides[axis];
    matrix->rows = rows;
  }
  product.rows = rows;
  return true;
}

Product without_depth(const Dims& batch, epilogue::Program program, const Matrix& output) {
  const Matrix nothing{.dtype = DType::bfloat16, .batch_strides = zeros_like(batch)};
  Product product;
  product.batch = batch;
  product.rows = output.rows;
  product.width = output.columns;
  product.a = nothing;
  product.b = {nothing};
  product.epilogue = std::move(program);
  product.outputs = {output};
  return product;
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix result = *this;
  std::swap(result.rows, result.columns);
  std::swap(result.row_stride, result.column_stride);
  result.blocks = blocks.transposed();
  return result;
}

bool Matrix::is_column_major() const { return row_stride != 0 && std::abs(row_stride) < std::abs(column_stride); }

Groups Groups::merged() const {
  Groups whole = *this;
  whole.offsets.row_stride *= offsets.rows - 1;
  whole.offsets.rows = 2;
  return whole;
}

std::int64_t Product::matrices() const { return picks ? std::min(picks->rows, batch[0]) : element_count(batch); }

bool Product::has_positions() const { return rows != 0 && width != 0 && element_count(batch) != 0; }

std::int64_t Product::reserve(std::int64_t bytes) {
  return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, 256));
}

Dims zeros_like(const Dims& dims) {
  Dims zeros;
  for (int axis = 0; axis < dims.size(); ++axis) zeros.push_back(0);
  return zeros;
}

Dims distinct(Dims batch, const Matrix& matrix) {
  for (int axis = 0; axis < batch.size(); ++axis) {
    if (matrix.batch_strides[axis] == 0) batch[axis] = 1;
  }
  return batch;
}

void vary_with(Matrix& like, const Matrix& other) {
  for (int axis = 0; axis < like.batch_strides.size(); ++axis) like.batch_strides[axis] |= other.batch_strides[axis];
}

Product pointwise_product(const Dims& batch, epilogue::Program program, std::vector<Matrix> inputs,
                          const Matrix& output, const std::optional<Groups>& groups) {
  return pointwise_product(batch, std::move(program), std::move(inputs), std::vector{output}, groups);
}

Product pointwise_product(const Dims& batch, epilogue::Program program, std::vector<Matrix> inputs,
                          std::vector<Matrix> outputs, const std::optional<Groups>& groups) {
  Product product = without_depth(batch, std::move(program), outputs.front());
  product.outputs = std::move(outputs);
  product.groups = groups;
  product.inputs = std::move(inputs);
  for (Matrix& input : product.inputs) {
    input.rows = product.rows;
    input.columns = product.width;
  }
  return with_merged_batch(std::move(product));
}

Matrix as_bits(Matrix matrix) {
  if (matrix.is_packed() || matrix.is_mx_scales()) {
    matrix.rows = ceil_div(matrix.rows, matrix.blocks.rows);
    matrix.columns = ceil_div(matrix.columns, matrix.blocks.columns);
    matrix.blocks = {};
    matrix.fragment_order = false;
    if (matrix.rows == 1) matrix.row_stride = 0;
    if (matrix.columns == 1) matrix.column_stride = 0;
  }
  if (size_of(matrix.dtype) == 1) matrix.dtype = DType::int8;
  return matrix;
}

Matrix as_read_by(const epilogue::Port& port, Matrix matrix) {
  if (port.role == epilogue::Port::Role::elements) return matrix;
  // Hosts and GPUs alike put the low word first.
  matrix.offset += port.role == epilogue::Port::Role::high_word ? 4 : 0;
  matrix.dtype = DType::int32;
  matrix.row_stride *= 2;
  matrix.column_stride *= 2;
  for (int axis = 0; axis < matrix.batch_strides.size(); ++axis) matrix.batch_strides[axis] *= 2;
  matrix.slot_aligned = false;
  return matrix;
}

Matrix stored_elements(Matrix cover) {
  const Blocks blocks = std::exchange(cover.blocks, {});
  cover.rows = cover.row_stride == 0 ? 1 : ceil_div(blocks.first_row + cover.rows, blocks.rows);
  cover.columns = cover.column_stride == 0 ? 1 : ceil_div(blocks.first_column + cover.columns, blocks.columns);
  cover.gathered = false;
  return cover;
}

Matrix covering_like(const Matrix& cover, Matrix elements) {
  elements.rows = cover.rows;
  elements.columns = cover.columns;
  elements.blocks = cover.blocks;
  elements.gathered = cover.gathered;
  return elements;
}

Product copy_product(Dims batch, const Matrix& from, const Matrix& to) {
  epilogue::Builder builder;
  builder.store({{.dtype = to.dtype}, {builder.input({.dtype = from.dtype}, 0)}});
  return pointwise_product(distinct(batch, to), std::move(builder).finish(), {from}, to);
}

Product row_sum_product(Dims batch, const RowSum& sum, const Matrix& to, const std::optional<Groups>& groups,
                        const std::optional<Matrix>& addend) {
  epilogue::Builder builder;
  const int total = builder.add({.kind = Kind::acc});
  builder.store({{.dtype = to.dtype},
                 {addend ? builder.apply("+", {total, builder.input({.dtype = addend->dtype}, 0)}) : total}});
  Product product = without_depth(groups ? Dims{1} : distinct(batch, to), std::move(builder).finish(), to);
  if (addend) product.inputs = {*addend};
  RowSum& own = product.row_sum.emplace(sum);
  own.indices.batch_strides = zeros_like(product.batch);
  if (own.weights) own.weights->batch_strides = own.indices.batch_strides;
  if (groups) {
    product.groups = {Groups::Axis::rows, groups->merged().offsets, to.rows};
    for (Matrix* matrix : all_matrices(product)) matrix->batch_strides = {0};
  }
  return with_merged_batch(std::move(product));
}

Matrix place_in_workspace(const Matrix& like, Product& owner) {
  const int size = size_of(like.dtype);
  const std::int64_t row_bytes = like.columns * size;
  const std::int64_t pitch = round_up(row_bytes, row_bytes >= 512 ? 128 : 16) / size;
  Matrix placed = like;
  placed.slot = Slot::workspace;
  placed.slot_aligned = true;
  placed.row_stride = like.rows > 1 ? pitch : 0;
  placed.column_stride = like.columns > 1 ? 1 : 0;
  std::int64_t elements = like.rows * pitch;
  for (int axis = owner.batch.size() - 1; axis >= 0; --axis) {
    if (like.batch_strides[axis] == 0) continue;
    placed.batch_strides[axis] = elements;
    elements *= owner.batch[axis];
  }
  placed.offset = owner.reserve(elements * size);
  return placed;
}

Product with_merged_batch(Product product) {
  for (int axis = product.batch.size() - 1; axis >= 0 && product.has_positions() && !product.has_listed_batch();
       --axis) {
    if (product.batch[axis] == 1 || merge_into_rows(product, axis) || merge_into_next(product, axis)) {
      drop_axis(product, axis);
    }
  }
  mark_reduced_axes(product);
  return product;
}

bool can_transpose(const Product& product) {
  if (product.gather || product.row_sum || (product.groups && !product.is_ragged(Groups::Axis::depth))) return false;
  if (!product.b_zero_points.empty()) return false;
  const epilogue::Program& program = product.epilogue;
  return program.acc_lanes == 1 && !product.rest && product.output_scales.empty() && !program.uses(Kind::width) &&
         std::ranges::all_of(program.inputs, [](const epilogue::Port& port) { return port.lanes == 1; }) &&
         std::ranges::all_of(program.stores, [](const epilogue::Store& store) { return store.port.lanes == 1; });
}

Product transposed(const Product& product) {
  Product result = product;
  std::swap(result.rows, result.width);
  std::swap(result.a, result.b.front());
  result.a_scales = product.b_scales.empty() ? std::nullopt : std::optional(product.b_scales.front());
  result.b_scales.clear();
  if (product.a_scales) result.b_scales.push_back(*product.a_scales);
  result.a_positions = product.b_positions.empty() ? std::nullopt : std::optional(product.b_positions.front());
  result.b_positions.clear();
  if (product.a_positions) result.b_positions.push_back(*product.a_positions);
  for (Matrix* matrix : all_matrices(result)) *matrix = matrix->transposed();
  for (epilogue::Instruction& instruction : result.epilogue.code) {
    if (instruction.kind == Kind::row || instruction.kind == Kind::column) {
      instruction.kind = instruction.kind == Kind::row ? Kind::column : Kind::row;
    }
  }
  mark_reduced_axes(result);
  return result;
}

bool outputs_are_column_major(const Product& product) {
  int count = 0;
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    if (product.epilogue.stores[i].port.fold != nullptr) continue;
    const Matrix& output = product.outputs[i];
    if (output.rows <= 1 || std::abs(output.row_stride) >= std::abs(output.column_stride)) return false;
    ++count;
  }
  return count > 0;
}

}  // namespace gemmsmith::problem
