#include "cpu/packed_weights.hpp"

#include <algorithm>

#include "cpu/transposed_reader.hpp"
#include "cpu/weight_reader.hpp"

namespace gemmsmith::cpu {
namespace {

/// `per_row` is how many k a row of a slab has: 2 of bfloat16, or 1 of float32.
template <int per_row>
class SlabWriter {
 public:
  using Target = Slabs;
  static constexpr bool fears_tiny_scales = per_row == 2;

  SlabWriter(const Slabs& slabs, std::int64_t column, std::int64_t k) : to_(slabs.at(k / per_row, column)) {}

  void take(int index, const Reals& first, const Reals& second) {
    Words* row = to_ + index / per_row * Slabs::row_vectors;
    if constexpr (per_row == 2) {
      pair_up(first, second, *row);
    } else {
      row[0] = reinterpret_cast<Words>(first);
      row[Slabs::row_vectors] = reinterpret_cast<Words>(second);
    }
  }
  void advance() { to_ += step_depth / per_row * Slabs::row_vectors; }

 private:
  Words* to_;
};

/// False if the block has to be converted into a copy first.
bool decode_in_place(const OperandBlock& b, DType dtype, const Slabs& slabs) {
  if (const std::optional<StoredWeights> weights = stored_weights(b)) return write_slabs(*weights, dtype, slabs);
  const std::optional<TransposedWeights> lines = transposed_weights(b, dtype);
  return lines &&
         (dtype == DType::bfloat16 ? read_transposed<SlabWriter<2>> : read_transposed<SlabWriter<1>>)(*lines, slabs);
}

}  // namespace

bool write_slabs(const StoredWeights& weights, DType dtype, const Slabs& slabs) {
  return (dtype == DType::bfloat16 ? read_weights<SlabWriter<2>> : read_weights<SlabWriter<1>>)(weights, slabs);
}

const void* pack_weights(const OperandBlock& b, DType dtype, Scratch& scratch) {
  const std::int64_t rows = ceil_div(b.values.rows, dtype == DType::bfloat16 ? 2 : 1), columns = b.values.columns;
  const Slabs slabs(rows, columns, scratch);
  if (!decode_in_place(b, dtype, slabs)) {
    thread_local Scratch converted;
    const std::optional<Factor> copy = without_gaps(b, dtype, converted);
    if (!copy || !write_slabs({dtype, *copy, b.values.rows}, dtype, slabs)) return nullptr;
  }
  for (std::int64_t column = 0; column < columns; column += slab_columns)
    std::fill_n(slabs.at(rows, column), (slabs.rows - rows) * Slabs::row_vectors, Words{});
  return slabs.data;
}

}  // namespace gemmsmith::cpu
