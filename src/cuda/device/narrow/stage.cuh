#pragma once

// What a stage of the `narrow` kernel holds, and which of a tile's columns a thread multiplies.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/tile_finder.cuh"
#include "cuda/device/common/tma.cuh"

namespace gemmsmith::device {

/// A stage has A's rows, B's panels as they are stored, B's table of scales, and A's scales.
template <class Config>
struct NarrowStage {
  /// A lies in blocks of 64 k, each with a line for every row.
  static constexpr u32 a_blocks = Config::stage_depth / stage_depth;
  static constexpr u32 a_block_bytes = Config::tile_rows * line_bytes;
  static constexpr u32 panel_columns = Config::tile_columns / Config::panels;
  static constexpr u32 panel_bytes = panel_columns * Config::stage_depth * Config::weight_bits / 8;
  static constexpr u32 panel_line = (Config::b_k_major ? Config::stage_depth : panel_columns) * Config::weight_bits / 8;
  static constexpr u32 b = a_blocks * a_block_bytes;
  static constexpr u32 table = b + Config::panels * panel_bytes;
  static constexpr u32 row_scales = table + Config::table_bytes;
};

template <class Config>
class NarrowRing : public Ring<Config::stages, Config::stage_barriers> {
 public:
  GEMMSMITH_DEVICE u32 offset() const { return this->slot() * Config::stage_bytes; }
};

/// A thread of the groups that multiply. A group's 64 columns are the rows of its wgmma: equally many of each panel,
/// and 16 for each warp. Of those a thread has two, and which two follows from how B is read.
template <class Config>
struct NarrowThread {
  static constexpr u32 group_threads = warps_per_group * warp_size;
  static constexpr u32 per_panel = slab_rows / Config::panels;
  /// Counted among the warps that multiply.
  u32 warp;

  GEMMSMITH_DEVICE u32 group() const { return warp / warps_per_group; }
  GEMMSMITH_DEVICE u32 in_group() const { return warp % warps_per_group * warp_size + thread_in_warp(); }
  GEMMSMITH_DEVICE u32 panel() const { return warp % warps_per_group * 16 / per_panel; }

  /// Among the group's 64.
  GEMMSMITH_DEVICE u32 column(u32 half) const {
    const u32 first = warp % warps_per_group * 16, quad = thread_in_warp() / 4;
    if (Config::b_k_major || Config::fragment_order) return first + 8 * half + quad;
    // `ldmatrix` transposes 16 bits at a time. Those are four 4-bit columns, which two warps share.
    return Config::weight_bits == 8 ? first + 2 * quad + half : first / 32 * 32 + 4 * quad + warp % 2 * 2 + half;
  }
  /// One of the group's columns, among those that the tile has of its panel.
  GEMMSMITH_DEVICE u32 in_panel(u32 column) const { return group() * per_panel + column % per_panel; }

  /// Barriers 0 and 3 are the block's.
  GEMMSMITH_DEVICE void meet_group() const {
    asm volatile("bar.sync %0, %1;" ::"r"(4 + group()), "n"(group_threads) : "memory");
  }
};

/// The rows of a tile that the result has.
template <class Config>
GEMMSMITH_DEVICE u32 live_rows(const Tile& tile) {
  return min(tile.row_end - tile.row, Config::tile_rows);
}

}  // namespace gemmsmith::device
