#pragma once

// How A and B lie in a stage of the `portable` kernel: as TMA would leave them, so that `ldmatrix` meets no conflict.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/positions.cuh"

namespace gemmsmith::device {

/// One operand. An *index* counts A's rows, or B's columns over all its panels.
template <class Config, bool is_a>
struct Side {
  static constexpr u32 extent = is_a ? Config::tile_rows : Config::tile_columns;
  static constexpr u32 panels = is_a ? 1 : Config::panels;
  static constexpr u32 per_panel = extent / panels;
  static constexpr u32 per_warp = extent / (is_a ? Config::warps_down : Config::warps_across);
  static constexpr bool k_major = is_a ? Config::a_k_major : Config::b_k_major;
  static constexpr bool is_sparse = is_a ? Config::sparse_a : Config::sparse_b;
  static constexpr bool has_scales = is_a ? Config::scales_rows : Config::scales_columns;
  /// Whether its lines end on 16 bytes.
  static constexpr bool has_whole_packets = is_a ? Config::a_has_whole_packets : Config::b_has_whole_packets;
  /// The k that a stage stores, which a sparse operand halves.
  static constexpr u32 depth = Config::stage_depth / (is_sparse ? 2 : 1);

  static constexpr u32 values = is_a ? 0 : Config::b_values;
  static constexpr u32 scales = Config::scales + (is_a || !Config::scales_rows ? 0 : 4 * Config::tile_rows);
  /// Where an index has the scales that the tensor cores apply.
  static GEMMSMITH_DEVICE u32 scale_words(u32 index) {
    return Config::scales + ((is_a ? 0 : Config::tile_rows) + index) * 4 * Config::scale_words;
  }
  static GEMMSMITH_DEVICE StagePositions<Config, extent> positions(u32 stage) { return {stage + Config::positions}; }

  /// A K-major operand has a line for each index. Any other has a box for every 128 bytes of indices, with a line for
  /// each k.
  static GEMMSMITH_SHARED u32 offset(u32 index, u32 k) {
    constexpr u32 size = Config::operand_bytes;
    constexpr u32 length = k_major ? depth * size : extent * size < line_bytes ? extent * size : line_bytes;
    if (k_major) return swizzled(index * length + k * size, length);
    return index * size / length * depth * length + swizzled(k * length + index * size % length, length);
  }

  static GEMMSMITH_DEVICE u32 first_of_warp() {
    const u32 warp = threadIdx.x / warp_size;
    return (is_a ? warp / Config::warps_across : warp % Config::warps_across) * per_warp;
  }

  /// The indices of a panel's tensor, from the tile's first to the last that it may read.
  static GEMMSMITH_DEVICE Span indices(const Geometry& geometry, const Tile& tile) {
    return is_a ? Span{tile.row, tile.row_end}
                : Span{tile.column * Config::interleave, geometry.width * Config::interleave};
  }
};

template <class Config>
constexpr u32 portable_threads = Config::warps_down * Config::warps_across * warp_size;

}  // namespace gemmsmith::device
