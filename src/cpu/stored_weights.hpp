#pragma once

// A block of B where it lies, with a table of its scales, for `WeightReader`.

#include <optional>

#include "cpu/lanes.hpp"
#include "cpu/multiplier.hpp"
#include "cpu/operand.hpp"
#include "cpu/scratch.hpp"

namespace gemmsmith::cpu {

/// Weights are decoded in steps of this many k, which share a scale.
constexpr int step_depth = 8;
/// The length of a group that spans any block.
constexpr std::int64_t endless = std::int64_t{1} << 40;

/// Packed weights, or a table of scales in the same layout.
struct Slabs {
  /// The vectors in a row of a slab.
  static constexpr std::int64_t row_vectors = slab_columns / word_lanes;

  Words* data = nullptr;
  /// Of each slab, with its padding.
  std::int64_t rows = 0;

  Slabs() = default;
  Slabs(std::int64_t live_rows, std::int64_t columns, Scratch& scratch) : rows(round_up(live_rows, slab_row_multiple)) {
    data = reinterpret_cast<Words*>(scratch.reserve(rows * round_up(columns, slab_columns)));
  }
  /// The 16 columns from a multiple of 16 on. Those of the next row are `row_vectors` further.
  Words* at(std::size_t row, std::size_t column) const {
    return data + (column / slab_columns * rows + row) * row_vectors + column % slab_columns / word_lanes;
  }
};

/// Row r of `slabs` has the scales, or the zero points, of the `depth` k from `r * depth - skipped` on.
struct ScaleTable {
  Slabs slabs;
  std::int64_t depth = 1;
  std::int64_t skipped = 0;
};

struct StoredWeights {
  DType dtype;
  /// Its rows are k, or bytes with two.
  Factor lines;
  std::int64_t depth;
  std::optional<ScaleTable> scales = {};
  /// If it has these, it has scales too, and its real values may not fit bfloat16.
  std::optional<ScaleTable> zero_points = {};
  bool fragment_order = false;
};

/// Whether bfloat16 has the bits for any such value times any such scale.
bool fits_bfloat16(DType values, std::optional<DType> scales = {});

/// Whether blocks of its B usually have `stored_weights`. Others have to be converted into a copy first.
bool decodes_in_place(const problem::Product& product);

/// Nothing if the block is sparse, if its lines have gaps, or if a step would not have one scale. The tables last until
/// the thread's next call.
std::optional<StoredWeights> stored_weights(const OperandBlock& b);

}  // namespace gemmsmith::cpu
