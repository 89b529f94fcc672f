#include "problem/reductions.hpp"

#include "core/arithmetic.hpp"
#include "epilogue/lower.hpp"

namespace gemmsmith::problem {
namespace {

using epilogue::Store;

/// One thread folds the partials of an element. Beyond this many, an earlier step folds them in groups.
constexpr std::int64_t most_terms = 48;

/// `terms` contiguous arrays of `elements` floats, one after another.
struct Partials {
  std::int64_t offset = 0;
  std::int64_t terms = 1;
  std::int64_t elements = 1;

  Matrix as_rows(std::int64_t rows) const {
    return {Slot::workspace, offset, DType::float32, rows, elements, rows > 1 ? elements : 0, elements > 1 ? 1 : 0};
  }
};

/// Lays out the partials of one output. Its kept axes lie innermost, and those it is reduced across number the terms.
Matrix lay_out(const Product& product, const Store& store, const Matrix& output, const Piece& piece, Partials& layout) {
  Matrix matrix = output;
  matrix.dtype = DType::float32;
  if (store.across_rows) matrix.rows = ceil_div(product.rows, piece.rows);
  if (store.across_columns) matrix.columns = ceil_div(product.width, piece.width);
  std::int64_t stride = 1;
  for (const bool kept : {true, false}) {
    const auto place = [&](std::int64_t size, std::int64_t output_stride, std::int64_t& own_stride) {
      if ((output_stride != 0) != kept) return;
      own_stride = size > 1 ? stride : 0;
      stride *= size;
    };
    place(matrix.columns, output.column_stride, matrix.column_stride);
    place(matrix.rows, output.row_stride, matrix.row_stride);
    for (int axis = product.batch.size() - 1; axis >= 0; --axis) {
      place(product.batch[axis], output.batch_strides[axis], matrix.batch_strides[axis]);
    }
    if (kept) layout.elements = stride;
  }
  layout.terms = stride / layout.elements;
  return matrix;
}

/// Folds every `groups`-th term together, leaving `groups` of them.
Product fold_in_groups(Partials& partials, epilogue::Fold fold, Product& owner) {
  const std::int64_t groups = ceil_div(partials.terms, most_terms);
  Matrix from = partials.as_rows(groups);
  from.term_stride = groups * partials.elements;
  from.terms_end = partials.terms * partials.elements;
  partials = {owner.reserve(4 * from.term_stride), groups, partials.elements};
  const Store store{.port = {.fold = fold}, .values = {}, .start = epilogue::identity_of(fold)};
  return pointwise_product({}, epilogue::finishing_program(store), {from}, partials.as_rows(groups));
}

Product finish(const Product& product, std::size_t index, Matrix from, const Partials& partials) {
  const Store& store = product.epilogue.stores[index];
  Matrix output = product.outputs[index];
  if (store.across_rows) output.rows = 1;
  if (store.across_columns) output.columns = 1;
  Dims batch = product.batch;
  for (int axis = 0; axis < batch.size(); ++axis) {
    if (output.batch_strides[axis] == 0) batch[axis] = 1;
  }
  if (store.across_rows) from.row_stride = 0;
  if (store.across_columns) from.column_stride = 0;
  from.offset = partials.offset;
  from.term_stride = partials.elements;
  from.terms_end = partials.terms * partials.elements;
  std::vector<Matrix> inputs = {from};
  if (store.initial) inputs.push_back(product.initials[index]);
  return pointwise_product(batch, epilogue::finishing_program(store), std::move(inputs), output);
}

}  // namespace

std::vector<Product> defer_reductions(Product& product, const Piece& piece) {
  std::vector<Product> finishing;
  for (std::size_t index = 0; index < product.outputs.size(); ++index) {
    const Store& store = product.epilogue.stores[index];
    if (store.port.fold == epilogue::Fold::none) continue;
    Partials partials;
    Matrix first = lay_out(product, store, product.outputs[index], piece, partials);
    first.slot = Slot::workspace;
    first.slot_aligned = true;
    first.offset = partials.offset = product.reserve(4 * partials.terms * partials.elements);
    while (partials.terms > most_terms && partials.elements <= INT32_MAX) {
      finishing.push_back(fold_in_groups(partials, store.port.fold, product));
    }
    finishing.push_back(finish(product, index, first, partials));
    product.outputs[index] = first;
  }
  return finishing;
}

}  // namespace gemmsmith::problem
