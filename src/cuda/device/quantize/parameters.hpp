#pragma once

// The arguments of the `quantize` kernel. Its rows are the lines of the source.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// Each thread holds runs of this many elements of a row.
constexpr int quantize_run = 8;

/// A block that one team cannot hold is measured in one launch and scaled in another.
enum class QuantizePhase : u8 { both, measure, scale };

struct QuantizeParameters {
  enum Role : u8 { source, values, scales, zero_points, global_scale, roles };

  struct Tensor {
    u8* data;
    i64 row_bytes, column_bytes;
    /// Whether whole runs along its own lines lie aligned and without gaps.
    bool in_vectors;
    bool zero_unused;
  };

  /// An axis is cut into cells, and a cell into the tiles that a team holds. A cell is a block, or one tile if each
  /// element has a scale of its own.
  struct Axis {
    u32 extent, cell_size, cells, tiles;
    bool is_ragged;
  };

  /// Batch axes, the innermost first.
  struct Batch {
    static constexpr int max_axes = 8;
    int axes;
    u32 sizes[max_axes];
    i64 bytes[max_axes][roles];
  };

  Tensor tensors[roles];
  Axis rows, columns;
  /// The axes along which the scales vary, and those that lie within a cell.
  Batch outer, inner;
  /// Over all axes: the cells, the tiles of each, and the teams that share those.
  u32 cells, tiles, shares;
  /// What `measure` leaves for `scale`.
  float* partials;
  /// Where a ragged axis ends, in one word or two.
  const u32* end;
  bool end_is_wide;
  bool power_of_two;
  float floor;
};

}  // namespace gemmsmith::device
