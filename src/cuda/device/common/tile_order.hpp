#pragma once

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// Kernels handle this many batch axes. The host loops over any others.
constexpr int batch_axes = 3;

/// Divides numbers below 2^31 by a run-time constant, with one multiplication.
struct Divisor {
  u32 value = 1;
  u32 multiplier = 1;
  u32 shift = 0;

  static GEMMSMITH_SHARED Divisor of(u32 value) {
    u32 shift = 0;
    while ((1ULL << shift) < value) ++shift;
    return {value, static_cast<u32>((((1ULL << shift) - value) << 32) / value + 1), shift};
  }

  GEMMSMITH_SHARED u32 quotient(u32 number) const {
    return (static_cast<u32>(static_cast<u64>(number) * multiplier >> 32) + number) >> shift;
  }

  /// Returns the quotient, and leaves the remainder in `number`.
  GEMMSMITH_SHARED u32 divide(u32& number) const {
    const u32 whole = quotient(number);
    number -= whole * value;
    return whole;
  }
};

/// Plain division, for a divisor that is used once and is not worth preparing.
struct PlainDivisor {
  u32 value = 1;

  static GEMMSMITH_SHARED PlainDivisor of(u32 value) { return {value}; }
  GEMMSMITH_SHARED u32 divide(u32& number) const {
    const u32 quotient = number / value;
    number -= quotient * value;
    return quotient;
  }
};

struct Span {
  u32 begin = 0;
  u32 end = 0;

  GEMMSMITH_SHARED u32 size() const { return end - begin; }
};

/// A tile's place: counted in tiles as `TileOrder` gives it, and in rows and base columns once a kernel has scaled it.
struct Tile {
  u32 row = 0;
  u32 column = 0;
  /// A ragged product has one axis, the group.
  u32 batch[batch_axes] = {};
  /// Rows from this one on are not the tile's to write.
  u32 row_end = 0;
  /// What its group sums over, if that is ragged: k, or pieces of a reduction.
  Span terms = {};
  /// If its K is split: which part it sums, and its number among the tiles that are.
  static constexpr u32 whole = ~0U;
  u32 split = 0;
  u32 joined = whole;
};

/// Numbers the tiles of a matrix so that those in work at one time share operands in the L2 cache.
///
/// The matrix is cut into bands, each a few tiles thick. A band is walked along its length, one crosswise line of tiles
/// after another, and every other band backwards, so that it starts on the operand that the last one ended on.
template <class Divisor>
struct BandOrder {
  u32 length = 0;
  u32 full_bands = 0;
  /// Whether a band is a few columns of tiles, and not a few rows.
  u32 column_bands = 0;
  Divisor per_band;
  Divisor thickness;
  Divisor last_thickness;

  static GEMMSMITH_SHARED BandOrder of(u32 rows, u32 columns, u32 band, bool column_bands) {
    const u32 across = column_bands ? columns : rows;
    const u32 length = column_bands ? rows : columns;
    const u32 thickness = band < across ? band : across;
    return {length,
            across / thickness,
            column_bands ? 1U : 0U,
            Divisor::of(thickness * length),
            Divisor::of(thickness),
            Divisor::of(across % thickness == 0 ? 1 : across % thickness)};
  }

  GEMMSMITH_SHARED void place(u32 index, Tile& tile) const {
    const u32 band = per_band.divide(index);
    const u32 line = band < full_bands ? thickness.divide(index) : last_thickness.divide(index);
    const u32 across = band * thickness.value + index;
    const u32 along = band % 2 == 0 ? line : length - 1 - line;
    tile.row = column_bands != 0 ? along : across;
    tile.column = column_bands != 0 ? across : along;
  }
};

/// Numbers the tiles of a batch of matrices, one matrix after another.
struct TileOrder {
  u32 count = 0;
  BandOrder<Divisor> bands;
  Divisor per_matrix;
  /// The sizes of the inner two batch axes.
  Divisor batch[batch_axes - 1];

  /// `sizes` are the batch axes, innermost first. The tiles must number less than 2^31.
  static GEMMSMITH_SHARED TileOrder of(u32 rows, u32 columns, const u32 (&sizes)[batch_axes], u32 band,
                                       bool column_bands) {
    return {rows * columns * sizes[0] * sizes[1] * sizes[2],
            BandOrder<Divisor>::of(rows, columns, band, column_bands),
            Divisor::of(rows * columns),
            {Divisor::of(sizes[0]), Divisor::of(sizes[1])}};
  }

  /// `batch_rank` is 0, 1 or `batch_axes`: the axes that may be longer than 1.
  template <int batch_rank>
  GEMMSMITH_SHARED Tile at(u32 index) const {
    Tile tile;
    if constexpr (batch_rank > 0) tile.batch[0] = per_matrix.divide(index);
    if constexpr (batch_rank > 1) {
      tile.batch[1] = batch[0].divide(tile.batch[0]);
      tile.batch[2] = batch[1].divide(tile.batch[1]);
    }
    bands.place(index, tile);
    return tile;
  }
};

}  // namespace gemmsmith::device
