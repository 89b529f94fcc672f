#pragma once

// Turns numbers into tiles, for `hopper`, `narrow` and `portable`, whose clusters are single blocks.

#include "cuda/device/common/groups.cuh"

namespace gemmsmith::device {

/// What a kernel that finds its tiles in this way knows.
template <class C>
concept TilesConfig = AxesConfig<C> && requires {
  has(C::tile_rows, C::tile_columns, C::tile_width, C::elastic);  // The width counts base columns.
  has(C::cluster_rows, C::cluster_columns, C::share_rows);  // Ragged rows are shared out in units of `share_rows`.
  has(C::splits_k);                                         // Whether tiles may sum only a part of K.
  has(C::joins_in_cluster);  // Whether a launch's cluster is the clusters that sum the parts of one tile.
};

/// What one knows whose stages in shared memory hold both operands as the tensor cores take them.
template <class C>
concept StagesConfig = TilesConfig<C> && requires {
  has(C::stages, C::stage_bytes, C::a_k_major, C::b_k_major, C::sparse_a);
  has(C::segments);                  // The operands along K.
  has(C::gathers, C::expands);       // Whether it gathers A, and expands B.
  has(C::promotes, C::scales_rows);  // Whether k steps are summed afresh, and A has scales for each.
};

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
  static GEMMSMITH_DEVICE u32 cluster(const Geometry& geometry) { return own_block(geometry) / size; }
  static GEMMSMITH_DEVICE u32 clusters(const Geometry& geometry) { return block_count(geometry) / size; }

  /// The ranks that share this block's part of A, and of B, as bit masks.
  GEMMSMITH_DEVICE u16 same_row() const {
    return ((1U << size) - 1) / ((1U << Config::cluster_rows) - 1) << (first_rank() + row);
  }
  GEMMSMITH_DEVICE u16 same_column() const {
    return ((1U << Config::cluster_rows) - 1) << (first_rank() + column * Config::cluster_rows);
  }

 private:
  static GEMMSMITH_DEVICE u32 first_rank() {
    u32 rank = 0;
    if constexpr (Config::joins_in_cluster) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank / size * size;
  }
};

template <class Config>
GEMMSMITH_DEVICE u32 used_width(const Geometry& geometry) {
  return Config::elastic ? geometry.tile_width : Config::tile_width;
}

/// Whether a dense product's tiles have `Geometry::tile_height` rows.
template <class Config>
constexpr bool has_own_height = requires { requires Config::has_own_height; };

/// The steps of k that a tile sums, unless K is ragged.
template <class Config>
GEMMSMITH_DEVICE Span steps_of(const Geometry& geometry, const Tile& tile) {
  if (!Config::splits_k || tile.joined == Tile::whole) return {0, geometry.k_steps};
  const u32 first = tile.split * geometry.splits.steps;
  return {first, min(first + geometry.splits.steps, geometry.k_steps)};
}

/// Turns the number of a cluster's tile into the tile of the block at `place`. Under ragged rows or picks a whole
/// warp must ask, in rising order. See `LineFinder` for `early`.
template <class Config, bool early = false>
class TileFinder {
  using Place = ClusterPlace<Config>;
  using Shares = RowShares<Config::tile_rows / Config::share_rows, Config::cluster_rows, Config::share_rows>;

 public:
  /// False if there are not that many tiles.
  GEMMSMITH_DEVICE bool find(const Geometry& geometry, u32 index, Place place, Tile& tile) {
    if (index >= geometry.order.count) return false;
    const Splits& splits = geometry.splits;
    u32 split = 0, joined = Tile::whole;
    if (Config::splits_k && index >= splits.whole_tiles) {
      index -= splits.whole_tiles;
      // Neighbours share operands if they sum the same k. But groups come in order, and a cluster holds one tile.
      if constexpr (Config::ragged == Ragged::none && !Config::picks && !Config::joins_in_cluster) {
        split = splits.tiles.divide(index);
      } else {
        split = index;
        index = splits.parts.divide(split);
      }
      joined = index * Place::size + place.column * Config::cluster_rows + place.row;
      index += splits.whole_tiles;
    }
    if constexpr (Config::ragged == Ragged::rows) {
      if (!find_in_groups(geometry, index, place, tile)) return false;
    } else {
      tile = geometry.order.at<Config::batch_rank>(index);
      if (Config::picks && !pick_matrix<early>(geometry, tile)) return false;
      const u32 height = has_own_height<Config> ? geometry.tile_height : Config::tile_rows;
      tile.row = (tile.row * Config::cluster_rows + place.row) * height;
      tile.row_end = has_own_height<Config> ? min(tile.row + height, geometry.rows) : geometry.rows;
    }
    if constexpr (Config::ragged == Ragged::depth) {
      const RankedGroup group = geometry.longest_first[tile.batch[0]];
      tile.batch[0] = group.index;
      tile.terms = Config::splits_k ? split_of(group.span, split, splits.parts.value) : group.span;
      if constexpr (!Config::cuts_steps) tile.terms = in_whole_blocks(group.span, geometry.offsets.limit);
    }
    tile.split = split;
    tile.joined = joined;
    tile.column = (tile.column * Config::cluster_columns + place.column) * used_width<Config>(geometry);
    return true;
  }

 private:
  /// Groups follow one another, each in bands of its own.
  GEMMSMITH_DEVICE bool find_in_groups(const Geometry& geometry, u32 index, Place place, Tile& tile) {
    const u32 across = divide_up(geometry.width, Config::tile_width * Config::cluster_columns);
    typename LineFinder<Shares, early>::Found found;
    if (!lines_.find(geometry, index / across, found)) return false;
    const Shares shares{found.rows};
    const BandOrder<Divisor>& whole = geometry.order.bands;
    BandOrder<PlainDivisor>::of(shares.lines(), across, whole.thickness.value, whole.column_bands != 0)
        .place(index - found.first_line * across, tile);
    const Span rows = shares.of(tile.row, place.row);
    tile.row = rows.begin;
    tile.row_end = rows.end;
    tile.batch[0] = found.group;
    return true;
  }

  LineFinder<Shares, early> lines_;
};

}  // namespace gemmsmith::device
