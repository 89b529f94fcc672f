#pragma once

// Where a warp's accumulators lie in the result, and where the result lies in a staging buffer.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// A warp finishes a *patch* of 16 rows by 16 base columns at a time, so each of its threads has 8 positions.
constexpr int patch_size = 16;
constexpr int patch_positions = 8;

/// The positions of a patch that each thread holds, when `interleave` adjacent columns of the product make one base
/// column. A tensor core gives thread t two adjacent columns of every 8, in the rows t / 4 and t / 4 + 8.
template <int interleave>
struct FragmentMap {
  /// How many adjacent base columns of a row one thread holds. Their positions are consecutive.
  static constexpr int run = interleave == 1 ? 2 : 1;
  /// In how many rows one thread has positions. The same column in the second row comes `run` positions later.
  static constexpr int rows = interleave == 4 ? 1 : 2;
  /// The bits of a thread's index that choose its rows. The others choose its columns.
  static constexpr u32 row_threads = interleave == 4 ? 0b11101 : 0b11100;

  static GEMMSMITH_SHARED u32 row(u32 thread, int position) {
    // With 4 lanes, neighbours trade a row each, so that both hold all the lanes of one.
    if (interleave == 4) return thread / 4 + thread % 2 * 8;
    return thread / 4 + position / run % 2 * 8;
  }

  static GEMMSMITH_SHARED u32 column(u32 thread, int position) {
    if (interleave == 4) return position * 2 + thread % 4 / 2;
    return position / run / 2 * 4 * run + thread % 4 * run + position % run;
  }
};

/// Where TMA's and wgmma's swizzle of `width` bytes puts the byte at `offset` of an aligned buffer.
GEMMSMITH_SHARED u32 swizzled(u32 offset, u32 width) { return offset ^ (offset >> 7 & (width / 16 - 1)) << 4; }

/// What the L2 cache writes at once, and the bytes between the rows of a chunk that is `Access::shifted`. They leave
/// room for a shift, and spread the rows over the banks.
constexpr u32 sector_bytes = 32;
GEMMSMITH_SHARED u32 shifted_pitch(u32 chunk_bytes) { return chunk_bytes + sector_bytes + 16; }

/// A warp's 16 rows of one tensor in shared memory, cut into the boxes that TMA moves.
struct StagedLayout {
  u32 columns = 0;
  u32 element_bytes = 0;
  /// Whether the tensor is column-major.
  bool transposed = false;

  /// A box's contiguous extent, which is also the width of its swizzle.
  GEMMSMITH_SHARED u32 line_bytes() const {
    const u32 whole = (transposed ? patch_size : columns) * element_bytes;
    return whole < 128 ? whole : 128;
  }
  GEMMSMITH_SHARED u32 box_columns() const { return transposed ? columns : line_bytes() / element_bytes; }
  GEMMSMITH_SHARED u32 box_bytes() const { return patch_size * box_columns() * element_bytes; }
  GEMMSMITH_SHARED u32 bytes() const { return patch_size * columns * element_bytes; }

  GEMMSMITH_SHARED u32 offset(u32 row, u32 column) const {
    if (transposed) return swizzled(column * line_bytes() + row * element_bytes, line_bytes());
    const u32 within = row * line_bytes() + column % box_columns() * element_bytes;
    return column / box_columns() * box_bytes() + swizzled(within, line_bytes());
  }

  /// The offset of the sum of two places whose rows, and whose columns, have no bit in common. With one a thread's own
  /// and the other a constant, all of a thread's addresses come from 8 registers at most.
  static GEMMSMITH_SHARED u32 offset_of_sum(u32 first_offset, u32 second_offset) {
    constexpr u32 swizzled_bits = 0x70;
    return (first_offset ^ (second_offset & swizzled_bits)) + (second_offset & ~swizzled_bits);
  }
};

}  // namespace gemmsmith::device
