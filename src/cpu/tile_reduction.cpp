#include "cpu/tile_reduction.hpp"

namespace gemmsmith::cpu {

TileReduction::TileReduction(const epilogue::Store& store, const Tile& tile)
    : store_(store),
      tile_(tile),
      rows_(store.across_rows ? 1 : tile.rows.size),
      columns_(store.across_columns ? 1 : tile.columns.size * store.port.lanes),
      totals_(rows_ * columns_, store.port.fold->identity) {}

void TileReduction::add(const float* values, int lane, Range rows, Range columns) {
  const std::int64_t step = store_.across_columns ? 0 : store_.port.lanes;
  for (std::int64_t row = rows.first; row < rows.end(); ++row) {
    double* total = totals_.data() + (store_.across_rows ? 0 : row - tile_.rows.first) * columns_ +
                    (columns.first - tile_.columns.first) * step + lane;
    for (std::int64_t i = 0; i < columns.size; ++i, total += step)
      *total = store_.port.fold->combine_on_cpu(*total, *values++);
  }
}

void TileReduction::write(const Block& partials, const Tiling& tiling) const {
  const Range rows{store_.across_rows ? tile_.rows.first / tiling.rows : tile_.rows.first, rows_};
  const Range columns{
      store_.across_columns ? tile_.columns.first / tiling.columns : tile_.columns.first * store_.port.lanes, columns_};
  std::vector<float> rounded(totals_.begin(), totals_.end());
  store(partials.part(rows, columns), rounded.data(), columns_);
}

void load_folded(const problem::Matrix& matrix, const epilogue::Reducer* fold, const problem::Bindings& bindings,
                 const Block& first_terms, float* to) {
  const auto* terms = reinterpret_cast<const float*>(matrix.data(bindings));
  const std::int64_t start = (first_terms.data - matrix.data(bindings)) / size_of(matrix.dtype);
  for (std::int64_t row = 0; row < first_terms.rows; ++row) {
    for (std::int64_t column = 0; column < first_terms.columns; ++column) {
      double total = fold->identity;
      std::int64_t at = start + row * first_terms.row_stride + column * first_terms.column_stride;
      for (; at < matrix.terms_end; at += matrix.term_stride) total = fold->combine_on_cpu(total, terms[at]);
      *to++ = static_cast<float>(total);
    }
  }
}

}  // namespace gemmsmith::cpu
