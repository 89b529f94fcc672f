#pragma once

// Which tiles a block of the `hopper` kernel works on, and which of its warps does what.

#include "barriers.cuh"
#include "ports.cuh"

namespace gemmsmith::device {

constexpr int warps_per_group = 4;
constexpr int math_warps = 2 * warps_per_group;
/// The rows of one wgmma.
constexpr int slab_rows = 64;

/// A block's place in its cluster, which covers `cluster_rows` × `cluster_columns` adjacent tiles.
template <class Config>
struct ClusterPlace {
  static constexpr u32 size = Config::cluster_rows * Config::cluster_columns;
  u32 row;
  u32 column;

  static GEMMSMITH_DEVICE ClusterPlace of(u32 rank) {
    return {rank % Config::cluster_rows, rank / Config::cluster_rows};
  }
  static GEMMSMITH_DEVICE ClusterPlace own() { return of(blockIdx.x % size); }

  /// The ranks that share this block's part of A, and of B, as bit masks.
  GEMMSMITH_DEVICE u16 same_row() const { return ((1U << size) - 1) / ((1U << Config::cluster_rows) - 1) << row; }
  GEMMSMITH_DEVICE u16 same_column() const {
    return ((1U << Config::cluster_rows) - 1) << column * Config::cluster_rows;
  }
};

/// Every `stride`-th tile of a block, from its `first`. Clusters take tiles in turn, so all blocks of one have equally
/// many; a block whose tile lies outside the result goes through the motions, as its peers count on it.
template <class Config>
class TileSchedule {
  using Place = ClusterPlace<Config>;

 public:
  GEMMSMITH_DEVICE explicit TileSchedule(const TileOrder& order, u32 first = 0, u32 stride = 1)
      : order_(order), index_(blockIdx.x / Place::size + first * clusters()), stride_(stride) {}

  GEMMSMITH_DEVICE bool next(Tile& tile) {
    if (index_ >= order_.count) return false;
    tile = order_.template at<Config::batched>(index_);
    tile.row = (tile.row * Config::cluster_rows + Place::own().row) * Config::tile_rows;
    tile.column = (tile.column * Config::cluster_columns + Place::own().column) * Config::tile_width;
    index_ += stride_ * clusters();
    return true;
  }

 private:
  static GEMMSMITH_DEVICE u32 clusters() { return gridDim.x / Place::size; }

  const TileOrder& order_;
  u32 index_;
  u32 stride_;
};

/// One of the 8 warps that multiply, in two groups. Cooperating groups each take half the rows of every tile.
/// In ping-pong each takes every other tile, and they take turns at the tensor cores.
template <class Config>
struct MathWarp {
  static constexpr u32 tile_stride = Config::ping_pong ? 2 : 1;
  /// The warps that work on one tile.
  static constexpr u32 per_tile = math_warps / tile_stride;
  static constexpr int slabs = Config::tile_rows / slab_rows * warps_per_group / per_tile;
  u32 index;

  GEMMSMITH_DEVICE u32 group() const { return index / warps_per_group; }
  GEMMSMITH_DEVICE u32 first_tile() const { return Config::ping_pong ? group() : 0; }
  GEMMSMITH_DEVICE u32 first_slab() const { return Config::ping_pong ? 0 : group() * slabs; }
  /// The first of this warp's 16 rows in one of its slabs, counted within the tile.
  GEMMSMITH_DEVICE u32 first_row(u32 slab) const {
    return (first_slab() + slab) * slab_rows + index % warps_per_group * 16;
  }

  GEMMSMITH_DEVICE void take_turn() const {
    if constexpr (Config::ping_pong) asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  GEMMSMITH_DEVICE void pass_turn() const {
    if constexpr (Config::ping_pong) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory");
  }
};

}  // namespace gemmsmith::device
