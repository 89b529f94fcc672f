#pragma once

// The `narrow` kernel, for weights of 4 or 8 bits beside a 16-bit A on Hopper. The weights reach shared memory as they
// are stored, and are decoded in registers, which are wgmma's left operand. One group of warps loads, and each of the
// others multiplies 64 of a tile's columns by all its rows. Blocks with few rows share an SM, with the next kernel's
// too.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/narrow/finish.cuh"
#include "cuda/device/narrow/loader.cuh"

namespace gemmsmith::device {

/// It also has a function `wgmma` for each multiple of `share_rows`.
template <class C>
concept NarrowConfig = TilesConfig<C> && requires {
  has<typename C::Weight, typename C::Activation>();
  has(C::stages, C::stage_bytes, C::b_k_major, C::segments, C::gathers, C::promotes, C::scales_rows);
  has(C::groups, C::has_scheduler, C::loader_registers, C::math_registers, C::launch_registers);
  has(C::weight_bits, C::fragment_order, C::stage_depth, C::batch_depth, C::promoted_depth);
  has(C::scaling, C::has_zero_points, C::scales_each_k, C::granule);  // See table.cuh.
  has(C::scales_in_runs, C::zero_points_in_runs, C::table_rounds, C::table_bytes);
  has(C::sums_in_parts);  // Whether one block sums the parts of K one after another.
  has(C::lanes, C::panels, C::interleave, C::run, C::rows_per_thread, C::chunk_rows);
  has(C::sums, C::codebook, C::tiles, C::tile_barriers, C::stage_barriers);  // Where these lie in shared memory.
};

/// Gives the bits that a cluster would, each of whose blocks sums one part. The total so far waits in the workspace.
template <class Config>
GEMMSMITH_DEVICE void multiply_in_parts(const Geometry& geometry, NarrowMultiplier<Config>& multiplier,
                                        const GroupTeam<Config>& team) {
  auto* totals =
      static_cast<FourSums<float>*>(geometry.splits.sums) + blockIdx.x * (team.threads * team.count / 4) + team.thread;
#pragma unroll 1
  for (u32 first = 0; first < geometry.k_steps; first += geometry.splits.steps) {
    if (first > 0)
      team.for_each([&](int i, float* sum) { totals[i / 4 * team.threads] = {sum[0], sum[1], sum[2], sum[3]}; });
    multiplier.multiply(team.rows, min(geometry.splits.steps, geometry.k_steps - first), team.sums);
    if (first == 0) continue;
    team.for_each([&](int i, float* sum) {
      const FourSums<float> total = totals[i / 4 * team.threads];
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] += total.at[j];
    });
  }
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void compute_narrow_tiles(const Parameters& parameters, NarrowThread<Config> thread) {
  const Geometry& geometry = parameters.geometry;
  NarrowMultiplier<Config> multiplier(thread);
  const GroupFinisher<Config, Epilogue> finisher(parameters, thread);
  TileSchedule<Config> tiles(geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; more = tiles.next(tile)) {
    NarrowSums<Config> sums;
    const GroupTeam<Config> team(thread, tile, sums);
    if constexpr (Config::sums_in_parts) {
      multiply_in_parts(geometry, multiplier, team);
    } else {
      multiplier.multiply(team.rows, steps_of<Config>(geometry, tile).size(), sums);
    }
    if constexpr (Config::joins_in_cluster) {
      finisher.finish_in_cluster(sums, tile);
      break;
    } else if (!Config::splits_k || tile.joined == Tile::whole || join_in_memory<float>(geometry.splits, tile, team)) {
      finisher.finish(sums, tile);
    }
  }
  constexpr u32 warps = Config::groups * warps_per_group;
  if constexpr (Config::ragged == Ragged::rows)
    zero_unused_rows<typename Epilogue::Outputs>(parameters, thread.warp, warps);
  fold_in_last_block<warps * warp_size>(parameters, thread.warp * warp_size + thread_in_warp(),
                                        typename Epilogue::Folds());
}

template <class Config>
GEMMSMITH_DEVICE void prepare_narrow_block(const Parameters& parameters, u32 warp) {
  constexpr u32 warps = Config::groups * warps_per_group;
  if (warp == 0 && elect_one()) {
    NarrowRing<Config>::initialise(1 + ((stores_by_thread<Config> ? 1 : 0) + (Config::gathers ? 1 : 0)) * warp_size,
                                   warps * (warp_size + Config::cluster_columns - 1));
    if constexpr (Config::has_scheduler) TileRing<Config>::initialise_barriers(narrow_loaders + warps, 0);
  } else if (warp == 1 && elect_one()) {
#pragma unroll
    for (int map = 0; map < Config::panels + (Config::gathers ? 0 : 1); ++map) prefetch_map(parameters.maps[map]);
  }
  ScaleTable<Config>::Decoder::prepare(Config::codebook);
  publish_barriers<(Config::cluster_columns > 1)>();
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void narrow_kernel(const Parameters& parameters) {
  static_assert(NarrowConfig<Config> && Config::stages >= narrow_loaders);
  // Asking for more registers than the block was launched with compiles, and then waits for ever.
  static_assert(Config::loader_registers + Config::groups * Config::math_registers <=
                (1 + Config::groups) * Config::launch_registers);
  constexpr bool shares_registers = Config::math_registers > Config::launch_registers;
  const u32 warp = warp_in_block();
  prepare_narrow_block<Config>(parameters, warp);

  if (warp < warps_per_group) {
    if constexpr (shares_registers) shrink_registers<Config::loader_registers>();
    if (warp < narrow_loaders) prefetch_narrow_weights<Config, Epilogue>(parameters, warp);
    __syncwarp();
    await_previous_kernel();
    if (warp < narrow_loaders) {
      load_stages<Config, Epilogue>(parameters, warp);
    } else if constexpr (Config::has_scheduler) {
      schedule_tiles<Config>(parameters.geometry);
    }
    if constexpr (Config::joins_in_cluster) {
      meet_cluster();
      leave_cluster();
    }
  } else {
    if constexpr (shares_registers) grow_registers<Config::math_registers>();
    await_previous_kernel();
    compute_narrow_tiles<Config, Epilogue>(parameters, {warp - warps_per_group});
  }
}

}  // namespace gemmsmith::device
