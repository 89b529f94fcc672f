#pragma once

// What a stage of the `narrow` kernel holds, and which of a tile's columns a thread multiplies.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/tile_finder.cuh"
#include "cuda/device/common/tma.cuh"

namespace gemmsmith::device {

/// A stage has a k step for each of a block's `k_groups`. That is A's rows, B's panels as they are stored, B's table of
/// scales, and A's scales, at these offsets.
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

/// The ring of stages. It keeps the address of shared memory, which ptxas would otherwise look up anew in every step.
template <class Config>
class NarrowRing {
 public:
  GEMMSMITH_DEVICE NarrowRing() : start_(__shfl_sync(~0U, shared_address(0), 0)) {}

  GEMMSMITH_DEVICE u32 address(u32 offset) const { return start_ + offset; }
  GEMMSMITH_DEVICE u32 stage(u32 k_group) const {
    return address((position_.slot * Config::k_groups + k_group) * Config::step_bytes);
  }
  /// Whether a step's table holds its scales without their decoder's gain: see `Scaling::power`.
  GEMMSMITH_DEVICE u16& lacks_gain(u32 k_group) const { return shared_object<u16>(barrier(2).address + 2 * k_group); }

  GEMMSMITH_DEVICE Barrier full() const { return barrier(0); }
  GEMMSMITH_DEVICE Barrier empty() const { return barrier(1); }
  GEMMSMITH_DEVICE void wait_until_full() const { full().wait(position_.parity); }
  GEMMSMITH_DEVICE void wait_until_empty() const { empty().wait(position_.parity ^ 1); }
  GEMMSMITH_DEVICE void advance() { position_.advance(); }
  GEMMSMITH_DEVICE void advance(u32 count) { position_.advance(count); }

 private:
  GEMMSMITH_DEVICE Barrier barrier(u32 kind) const {
    return {address(Config::stage_barriers + 8 * (kind * Config::stages + position_.slot))};
  }

  u32 start_;
  RingPosition<Config::stages> position_;
};

/// The k steps that a tile's first k group sums. Each further one takes as many, from `part_steps` later.
template <class Config>
GEMMSMITH_DEVICE u32 part_steps(const Geometry& geometry) {
  return geometry.splits.steps / Config::k_groups;
}
template <class Config>
GEMMSMITH_DEVICE Span first_steps(const Geometry& geometry, const Tile& tile) {
  const Span all = steps_of<Config>(geometry, tile);
  return {all.begin, Config::k_groups == 1 ? all.end : min(all.end, all.begin + part_steps<Config>(geometry))};
}

/// A thread of the groups that multiply. A group's 64 columns are the rows of its wgmma: equally many of each panel,
/// and 16 for each warp. Of those a thread has two, and which two follows from how B is read. Where a tile has few
/// columns, several groups have the same ones, and each sums a part of K.
template <class Config>
struct NarrowThread {
  static constexpr u32 group_threads = warps_per_group * warp_size;
  static constexpr u32 per_panel = slab_rows / Config::panels;
  /// Counted among the warps that multiply.
  u32 warp;

  GEMMSMITH_DEVICE u32 group() const { return warp / warps_per_group; }
  GEMMSMITH_DEVICE u32 column_group() const { return group() / Config::k_groups; }
  GEMMSMITH_DEVICE u32 k_group() const { return group() % Config::k_groups; }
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
  GEMMSMITH_DEVICE u32 in_panel(u32 column) const { return column_group() * per_panel + column % per_panel; }

  /// Barriers 0 and 3 are the block's, and 1 and 2 the loaders'.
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
