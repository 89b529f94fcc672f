#pragma once

// Which warps of the `hopper` and `blackwell` kernels do what.

#include "cuda/device/blackwell/descriptors.hpp"
#include "cuda/device/common/barriers.cuh"
#include "cuda/device/common/tile_finder.cuh"
#include "cuda/device/common/weights.cuh"
#include "cuda/device/common/wgmma.cuh"

namespace gemmsmith::device {

/// What both kernels know.
template <class C>
concept PipelineConfig = StagesConfig<C> && OperandsConfig<C> && requires {
  has(C::ping_pong, C::has_scheduler);
  has(C::b_swizzle, C::first_edge_map);   // The bytes of a line of B, and where the maps of edges start.
  has(C::least_columns, C::column_step);  // The widths that the tile may have.
  has(C::terms);                          // Of each of B's elements.
  has(C::unrolled, C::chunk_width, C::input_buffers, C::output_buffers);
  // The rest are bytes of shared memory: where something starts, the size of one buffer, and the pitch of buffers.
  has(C::inputs, C::input_bytes, C::input_pitch, C::outputs, C::output_bytes, C::output_pitch);
  has(C::vectors, C::vector_bytes, C::scales, C::scale_bytes);
  has(C::tiles, C::tile_barriers, C::stage_barriers, C::vector_barriers, C::input_barriers, C::own_memory);
};

template <class Config>
constexpr bool has_tensor_memory = requires { Config::tensor_columns; };

/// The first group's warps, in order: those that load operands, one that finds tiles, and those that load vectors.
template <class Config>
struct LoaderGroup {
  /// Whether a stage has more than what one thread can have TMA load. The last two operand warps then copy the rest.
  static constexpr bool copies_by_thread = !has_tensor_memory<Config> && (Config::gathers || Config::scale_bytes > 0);
  static constexpr u32 copy_warps = copies_by_thread ? 2 : 0;
  /// The first operand warp drives TMA. It copies too if no warp is spare, or only scales for a large tile: one more
  /// warp that waits then takes issue slots from promotion. A small tile's step is too short for one warp to do both.
  static constexpr bool first_warp_copies =
      copies_by_thread && ((Config::has_scheduler && Config::vector_bytes > 0) ||
                           (!Config::gathers && Config::tile_rows * Config::tile_columns >= 128 * 128));
  static constexpr u32 first_copy_warp = first_warp_copies ? 0 : 1;
  /// Where sums are in tensor memory, the second issues the tensor cores' instructions.
  static constexpr u32 operand_warps = has_tensor_memory<Config> ? 2 : first_copy_warp + copy_warps;
  static constexpr u32 first_vector_warp = operand_warps + (Config::has_scheduler ? 1 : 0);
  static constexpr u32 vector_warps = Config::vector_bytes > 0 ? warps_per_group - first_vector_warp : 0;
};

/// Numbers the threads of the two warps that copy.
GEMMSMITH_DEVICE u32 copy_thread() { return threadIdx.x % slab_rows; }

/// How much of a tile there is to multiply.
template <class Config>
struct TileWork {
  const Geometry& geometry;
  const Tile& tile;

  GEMMSMITH_DEVICE u32 slabs() const {
    return Config::ragged == Ragged::rows ? divide_up(tile.row_end - tile.row, slab_rows)
                                          : Config::tile_rows / slab_rows;
  }
  /// The rows of a sparse A whose positions are loaded. A tile that is wholly outside takes the first row's.
  GEMMSMITH_DEVICE Span rows_with_positions() const {
    return tile.row < geometry.rows ? Span{tile.row, min(tile.row + Config::tile_rows, geometry.rows)} : Span{0, 1};
  }
  /// The tile's k steps. Where groups cut steps, they count from the tile's own first k.
  GEMMSMITH_DEVICE Span step_span() const {
    if constexpr (Config::cuts_steps) return {0, depth_steps().count()};
    if constexpr (Config::ragged == Ragged::depth)
      return {tile.terms.begin / Config::stage_depth, tile.terms.end / Config::stage_depth};
    return steps_of<Config>(geometry, tile);
  }
  GEMMSMITH_DEVICE u32 steps() const { return step_span().size(); }
  /// Whether it is the last k step of a ragged K, which is padded with zeros and may have fewer slices.
  GEMMSMITH_DEVICE bool is_short(u32 step) const { return Config::cuts_steps && step + 1 == steps(); }
  /// A k step of terms is never cut short, and so counts as one slice.
  static constexpr u32 whole_slices = Config::terms > 1 ? 1 : Config::sparse_a ? sparse_stage_slices : stage_slices;
  GEMMSMITH_DEVICE DepthSteps depth_steps() const {
    return {tile.terms, Config::stage_depth, Config::stage_depth / whole_slices};
  }
  GEMMSMITH_DEVICE u32 slices(u32 step) const { return is_short(step) ? depth_steps().last_slices() : whole_slices; }
};

/// One of the 8 warps that multiply, in two groups. Cooperating groups each take every other slab of every tile.
/// In ping-pong each takes every other tile, and they take turns at the tensor cores.
template <class Config>
struct MathWarp {
  static constexpr u32 tile_stride = Config::ping_pong ? 2 : 1;
  static constexpr u32 slab_stride = Config::ping_pong ? 1 : 2;
  /// The warps that work on one tile.
  static constexpr u32 per_tile = math_warps / tile_stride;
  static constexpr int slabs = Config::tile_rows / slab_rows / slab_stride;
  u32 index;

  GEMMSMITH_DEVICE u32 group() const { return index / warps_per_group; }
  GEMMSMITH_DEVICE u32 first_tile() const { return Config::ping_pong ? group() : 0; }
  GEMMSMITH_DEVICE u32 first_slab() const { return Config::ping_pong ? 0 : group(); }
  /// The first of this warp's 16 rows in one of its slabs, counted within the tile.
  GEMMSMITH_DEVICE u32 first_row(u32 slab) const {
    if constexpr (has_tensor_memory<Config>) return first_lane_of(index);
    return (first_slab() + slab * slab_stride) * slab_rows + index % warps_per_group * 16;
  }

  /// How many of its slabs the group must multiply, and in how many this warp has rows to finish.
  GEMMSMITH_DEVICE u32 slabs_to_multiply(const Tile& tile) const { return slabs_from(first_slab() * slab_rows, tile); }
  GEMMSMITH_DEVICE u32 slabs_to_finish(const Tile& tile) const { return slabs_from(first_row(0), tile); }

  GEMMSMITH_DEVICE void take_turn() const {
    if constexpr (Config::ping_pong) asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  GEMMSMITH_DEVICE void pass_turn() const {
    if constexpr (Config::ping_pong) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory");
  }

 private:
  static GEMMSMITH_DEVICE u32 slabs_from(u32 row, const Tile& tile) {
    constexpr u32 pitch = slab_stride * slab_rows;
    return Config::ragged == Ragged::rows ? (tile.row_end - tile.row + pitch - 1 - row) / pitch : slabs;
  }
};

}  // namespace gemmsmith::device
