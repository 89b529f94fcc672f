#include "cpu/indexed_rows.hpp"

#include <algorithm>

#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

bool has_row(const Block& block, std::int64_t row) { return row >= 0 && row < block.rows; }

template <class Element>
void gather(const Block& source, const Block& indices, const Block& to) {
  for (std::int64_t row = 0; row < to.rows; ++row) {
    Element* out = reinterpret_cast<Element*>(to.data) + row * to.row_stride;
    const std::int64_t index = indices.integer_at(row, 0);
    if (!has_row(source, index)) {
      std::fill_n(out, to.columns, Element{});
      continue;
    }
    const Element* in = reinterpret_cast<const Element*>(source.data) + index * source.row_stride;
    if (source.column_stride == 1) {
      std::copy_n(in, to.columns, out);
    } else {
      for (std::int64_t column = 0; column < to.columns; ++column) out[column] = in[column * source.column_stride];
    }
  }
}

void add_scaled(float weight, const float* values, std::int64_t count, float* __restrict sums) {
  epilogue::vectorised([=] {
    for (std::int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
  });
}

}  // namespace

Block gathered_rows(const Block& source, const Block& indices, Scratch& scratch) {
  const std::int64_t per_word = sizeof(float) / size_of(source.dtype);
  const std::int64_t words = Scratch::stride_for(ceil_div(source.columns, per_word));
  auto* data = reinterpret_cast<std::byte*>(scratch.reserve(indices.rows * words));
  const Block copy{data, source.dtype, indices.rows, source.columns, words * per_word, 1};
  (per_word == 1 ? gather<float> : per_word == 2 ? gather<std::uint16_t> : gather<std::uint8_t>)(source, indices, copy);
  return copy;
}

void add_row_sum(const problem::Product& product, const problem::Bindings& bindings, const Tile& tile,
                 const Sums& sums) {
  thread_local Scratch scratch;
  float* values = scratch.reserve(tile.columns.size);
  const problem::RowSum& sum = *product.row_sum;
  const Block first = block_of(sum.source, bindings, product.batch, tile.batch);
  const Block indices = block_of(sum.indices, bindings, {}, 0);
  const Block weights = sum.weights ? block_of(*sum.weights, bindings, {}, 0) : Block{};
  for (std::int64_t row = tile.rows.first; row < tile.rows.end(); ++row) {
    Block source = first;
    source.data += row * sum.source.term_stride * size_of(source.dtype);
    for (std::int64_t term = 0; term < indices.columns; ++term) {
      const std::int64_t index = indices.integer_at(row, term);
      if (!has_row(source, index)) continue;
      float weight = 1;
      if (sum.weights) load(weights.part({row, 1}, {term, 1}), &weight, 1);
      load_real(source.part({index, 1}, tile.columns), values, tile.columns.size);
      add_scaled(weight, values, tile.columns.size, sums.data + (row - tile.rows.first) * sums.stride);
    }
  }
}

}  // namespace gemmsmith::cpu
