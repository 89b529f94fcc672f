#include "problem/reductions.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "epilogue/lower.hpp"

namespace gemmsmith::problem {
namespace {

using epilogue::Store;

/// One thread folds the partials of an element. Beyond this many, an earlier step folds them in groups.
constexpr std::int64_t most_terms = 48;
/// It loads this many at once.
constexpr std::int64_t terms_in_flight = 16;

/// `terms` contiguous arrays of `elements` floats, one after another.
struct Partials {
  std::int64_t offset = 0;
  std::int64_t terms = 1;
  std::int64_t elements = 1;

  Matrix as_rows(std::int64_t rows) const {
    return {Slot::workspace, offset, DType::float32, rows, elements, rows > 1 ? elements : 0, elements > 1 ? 1 : 0};
  }
};

/// Lays out the partials of one output: `rows` × `columns` for each index of `batch`. The output's kept axes lie
/// innermost, and those it is reduced across number the terms.
Matrix lay_out(const Dims& batch, std::int64_t rows, std::int64_t columns, const Matrix& output, Partials& layout) {
  Matrix matrix{Slot::workspace, 0, DType::float32, rows, columns, 0, 0, output.batch_strides};
  std::int64_t stride = 1;
  for (const bool kept : {true, false}) {
    const auto place = [&](std::int64_t size, std::int64_t output_stride, std::int64_t& own_stride) {
      if ((output_stride != 0) != kept) return;
      own_stride = size > 1 ? stride : 0;
      stride *= size;
    };
    place(matrix.columns, output.column_stride, matrix.column_stride);
    place(matrix.rows, output.row_stride, matrix.row_stride);
    for (int axis = batch.size() - 1; axis >= 0; --axis) {
      place(batch[axis], output.batch_strides[axis], matrix.batch_strides[axis]);
    }
    if (kept) layout.elements = stride;
  }
  layout.terms = stride / layout.elements;
  return matrix;
}

epilogue::Program folding_program(const epilogue::Reducer* fold) {
  return epilogue::finishing_program({.port = {.fold = fold}, .values = {}, .start = fold->identity});
}

/// Into how many partials each group's pieces are folded. More of them shorten the chain of a group that has all the
/// rows, and fewer leave less for the next step to read.
std::int64_t count_ways(std::int64_t pieces, std::int64_t groups) {
  constexpr std::int64_t few = 8, typical_terms = 4;
  return std::min(ceil_div(pieces, most_terms), std::max(few, pieces / (groups * typical_terms)));
}

/// Room for the pieces of all groups, numbered as `Groups::Axis::pieces` says.
Matrix place_pieces(Product& product, std::int64_t piece_rows, std::int64_t columns) {
  const std::int64_t rows = product.rows / piece_rows + product.batch[0];
  const std::int64_t offset = product.reserve(4 * rows * columns);
  return {Slot::workspace, offset, DType::float32, rows, columns, columns, columns > 1 ? 1 : 0, {columns}};
}

/// Folds each group's pieces into its rows of `to`.
Product fold_pieces(const Product& product, std::int64_t piece_rows, const epilogue::Reducer* fold, Matrix from,
                    const Matrix& to) {
  from.batch_strides = {0};
  from.term_stride = to.rows * from.row_stride;
  from.terms_end = from.rows * from.row_stride;
  const Groups groups{Groups::Axis::pieces, product.groups->offsets, product.rows, piece_rows};
  return pointwise_product(product.batch, folding_program(fold), {from}, to, groups);
}

/// Folds every `groups`-th term together, leaving `groups` of them.
Product fold_in_groups(Partials& partials, const epilogue::Reducer* fold, Product& owner) {
  const bool is_short = partials.terms <= terms_in_flight * terms_in_flight;  // Each step then waits for memory once.
  const std::int64_t groups = ceil_div(partials.terms, is_short ? terms_in_flight : most_terms);
  Matrix from = partials.as_rows(groups);
  from.term_stride = groups * partials.elements;
  from.terms_end = partials.terms * partials.elements;
  partials = {owner.reserve(4 * from.term_stride), groups, partials.elements};
  return pointwise_product({}, folding_program(fold), {from}, partials.as_rows(groups));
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
  epilogue::Program program = epilogue::finishing_program(store);
  for (const epilogue::Port& port : std::span(program.inputs).subspan(1))
    inputs.push_back(as_read_by(port, product.initials[index]));
  const bool keeps_ragged_rows = product.is_ragged(Groups::Axis::rows) && !store.across_rows;
  return pointwise_product(batch, std::move(program), std::move(inputs), output,
                           keeps_ragged_rows ? std::optional(product.groups->merged()) : std::nullopt);
}

void defer(Product& product, std::size_t index, const Piece& piece, std::vector<Product>& finishing) {
  const Store& store = product.epilogue.stores[index];
  const Matrix& output = product.outputs[index];
  const bool ragged_rows = product.is_ragged(Groups::Axis::rows);
  const bool has_pieces = ragged_rows && store.across_rows && product.has_positions();
  const std::int64_t columns = store.across_columns ? ceil_div(product.width, piece.width) : output.columns;
  std::int64_t rows = store.across_rows ? ceil_div(product.rows, piece.rows) : output.rows;
  if (has_pieces) rows = count_ways(rows, product.batch[0]);

  Partials partials;
  // A ragged row is in one group only, so the groups add no terms to it.
  Matrix first = lay_out(ragged_rows && !store.across_rows ? Dims{1} : product.batch, rows, columns, output, partials);
  const bool is_as_folded =
      output.dtype == DType::float32 && !store.initial && store.start == store.port.fold->identity;
  if (piece.may_be_result && partials.terms == 1 && is_as_folded && product.has_positions() && !product.groups) return;
  first.offset = partials.offset = product.reserve(4 * partials.terms * partials.elements);
  const Matrix written = has_pieces ? place_pieces(product, piece.rows, columns) : first;
  if (has_pieces) finishing.push_back(fold_pieces(product, piece.rows, store.port.fold, written, first));
  while (partials.terms > most_terms && partials.elements <= INT32_MAX) {
    finishing.push_back(fold_in_groups(partials, store.port.fold, product));
  }
  finishing.push_back(finish(product, index, first, partials));
  product.outputs[index] = written;
}

}  // namespace

std::vector<Product> defer_reductions(Product& product, const Piece& piece) {
  std::vector<Product> finishing;
  for (std::size_t index = 0; index < product.outputs.size(); ++index) {
    if (product.epilogue.stores[index].port.fold != nullptr) defer(product, index, piece, finishing);
  }
  return finishing;
}

}  // namespace gemmsmith::problem
