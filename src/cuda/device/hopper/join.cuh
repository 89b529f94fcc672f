#pragma once

// Where K is split, brings each math warp's sums of all the parts together in one of them, which finishes those rows.

#include "cuda/device/common/join.cuh"
#include "cuda/device/hopper/multiply.cuh"

namespace gemmsmith::device {

/// A math warp as a team: see `join_in_memory`. Slabs in which it has no row of the result are left out.
template <class Config>
struct WarpTeam {
  static constexpr u32 threads = MathWarp<Config>::per_tile * warp_size;
  static constexpr int per_slab = Sums<Config>::per_slab, count = Sums<Config>::slabs * per_slab;

  GEMMSMITH_DEVICE WarpTeam(const Geometry& geometry, const Tile& tile, MathWarp<Config> warp, Sums<Config>& own)
      : index(warp.index % MathWarp<Config>::per_tile), thread(index * warp_size + thread_in_warp()), sums(own) {
#pragma unroll
    for (int slab = 0; slab < own.slabs; ++slab)
      slabs += tile.row + warp.first_row(slab) < tile.row_end && tile.column < geometry.width ? 1 : 0;
  }

  template <class Test>
  GEMMSMITH_DEVICE bool agree(const Test& test) const {
    __syncwarp();
    const bool holds = thread_in_warp() == 0 && test();
    __syncwarp();
    return __shfl_sync(~0U, holds, 0);
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_each(const Visit& visit) const {
#pragma unroll
    for (int slab = 0; slab < Sums<Config>::slabs; ++slab) {
      if (slab > 0 && slab >= slabs) break;
#pragma unroll
      for (int i = 0; i < per_slab; i += 4) visit(slab * per_slab + i, sums.at[slab] + i);
    }
  }

  u32 index, thread, slabs = 0;
  Sums<Config>& sums;
};

/// The parts of a tile are the blocks of one cluster, which has no other tile. Each warp's rows have an owner among
/// them, and once all have stopped multiplying, the others send their sums to where its stages were.
template <class Config>
struct ClusterJoin {
  using Sum = typename Config::Sum;

  static GEMMSMITH_DEVICE void initialise_barriers(u32 parts) {
    multiplied().initialise(parts * MathWarp<Config>::per_tile);
#pragma unroll
    for (u32 warp = 0; warp < MathWarp<Config>::per_tile; ++warp) landed(warp).initialise(1);
  }

  static GEMMSMITH_DEVICE bool join(const Divisor& parts, const Tile& tile, const WarpTeam<Config>& team) {
    constexpr u32 warp_bytes = WarpTeam<Config>::count * warp_size * sizeof(Sum);
    const auto rank_of = [](u32 part) {
      return part * ClusterPlace<Config>::size + blockIdx.x % ClusterPlace<Config>::size;
    };
    const u32 others = parts.value - 1;
    u32 owner = team.index;
    const u32 start = parts.divide(owner) * others * warp_bytes + thread_in_warp() * sizeof(FourSums<Sum>);
    if (thread_in_warp() <= others) multiplied().arrive_in(rank_of(thread_in_warp()));
    multiplied().wait(0);
    if (team.slabs == 0) return false;
    if (tile.split != owner) {
      const u32 to =
          address_in(rank_of(owner), shared_address(start + (tile.split - (tile.split > owner)) * warp_bytes));
      const Barrier remote = landed(team.index).in(rank_of(owner));
      team.for_each([&](int i, const Sum* sum) {
        using Word = Either<is_same<Sum, float>, float, u32>;
        const Either<is_same<Sum, float>, float4, uint4> words{Word(sum[0]), Word(sum[1]), Word(sum[2]), Word(sum[3])};
        remote.send(to + i * warp_size * sizeof(Sum), words);
      });
      return false;
    }
    if (elect_one()) landed(team.index).arrive_expecting(others * team.slabs * (warp_bytes / Sums<Config>::slabs));
    landed(team.index).wait(0);
#pragma unroll 1
    for (u32 other = 0; other < others; ++other) {
      team.for_each([&](int i, Sum* sum) {
        const auto terms = shared_at<FourSums<Sum>>(start + other * warp_bytes + i * warp_size * sizeof(Sum));
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] += terms.at[j];
      });
    }
    return true;
  }

 private:
  static GEMMSMITH_DEVICE Barrier multiplied() { return Barrier::at(Config::own_memory, 0); }
  static GEMMSMITH_DEVICE Barrier landed(u32 warp) { return Barrier::at(Config::own_memory, 1 + warp); }
};

/// Whether the warp now has the whole sums of its rows.
template <class Config>
GEMMSMITH_DEVICE bool join_parts(const Geometry& geometry, const Tile& tile, MathWarp<Config> warp,
                                 Sums<Config>& sums) {
  const WarpTeam<Config> team(geometry, tile, warp, sums);
  if constexpr (Config::joins_in_cluster) {
    return ClusterJoin<Config>::join(geometry.splits.parts, tile, team);
  } else {
    return team.slabs > 0 && join_in_memory<typename Config::Sum>(geometry.splits, tile, team);
  }
}

}  // namespace gemmsmith::device
