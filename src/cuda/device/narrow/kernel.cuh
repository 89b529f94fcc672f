#pragma once

// The `narrow` kernel, for weights of 4 or 8 bits beside a 16-bit A on Hopper. The weights reach shared memory as they
// are stored, and are decoded in registers, which are wgmma's left operand. One group of warps loads, and each of the
// others multiplies 64 of a tile's columns by all its rows. Blocks with few rows may share an SM.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/narrow/finish.cuh"
#include "cuda/device/narrow/loader.cuh"

namespace gemmsmith::device {

/// It also has a function `wgmma` for each height: see `height_below`.
template <class C>
concept NarrowConfig = TilesConfig<C> && requires {
  has<typename C::Weight, typename C::Activation>();
  has(C::stages, C::step_bytes, C::box_rows, C::has_own_height, C::b_k_major, C::segments, C::gathers, C::promotes,
      C::scales_rows);
  has(C::groups, C::k_groups, C::turns, C::has_scheduler, C::loader_registers, C::math_registers, C::launch_registers);
  has(C::weight_bits, C::fragment_order, C::stage_depth, C::batch_depth, C::promoted_depth);
  has(C::scaling, C::has_zero_points, C::scales_each_k, C::granule);  // See table.cuh.
  has(C::scales_in_runs, C::zero_points_in_runs, C::one_scale_per_job, C::job_places, C::table_rounds, C::table_bytes);
  has(C::sums_in_parts, C::holds_totals);  // See `multiply_in_parts`.
  has(C::lanes, C::panels, C::interleave, C::run, C::rows_per_thread, C::rows_in_flight, C::chunk_rows);
  has(C::sums, C::codebook, C::tiles, C::tile_barriers, C::stage_barriers);  // Where these lie in shared memory.
};

/// The k of these steps, less what is known to lie past the end.
template <class Config>
GEMMSMITH_DEVICE u32 depth_of(const Geometry& geometry, Span steps) {
  const u32 whole = steps.size() * Config::stage_depth;
  return Config::segments > 1 || Config::k_groups > 1 ? whole
                                                      : min(whole, geometry.depth - steps.begin * Config::stage_depth);
}

/// Sums the parts of K one after another, which gives the bits that a cluster would. Unless the config `holds_totals`
/// in registers, they wait in the workspace.
template <class Config>
GEMMSMITH_DEVICE void multiply_in_parts(const Geometry& geometry, NarrowMultiplier<Config>& multiplier,
                                        const GroupTeam<Config>& team) {
  auto* stored = static_cast<FourSums<float>*>(geometry.splits.sums) +
                 own_block(geometry) * (team.threads * team.count / 4) + team.thread;
  FourSums<float> held[Config::holds_totals ? GroupTeam<Config>::count / 4 : 1] = {};
  const auto total = [&](int i) -> FourSums<float>& {
    return Config::holds_totals ? held[i / 4] : stored[i / 4 * team.threads];
  };
#pragma unroll 1
  for (u32 first = 0; first < geometry.k_steps; first += geometry.splits.steps) {
    if (first > 0) team.for_each([&](int i, float* sum) { total(i) = {sum[0], sum[1], sum[2], sum[3]}; });
    multiplier.multiply(team.rows, min(geometry.splits.steps, geometry.k_steps - first) * Config::stage_depth,
                        team.sums);
    if (first == 0) continue;
    team.for_each([&](int i, float* sum) {
      const FourSums<float> before = total(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] += before.at[j];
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
    NarrowSums<Config> sums[Config::turns];
    const GroupTeam<Config> team(thread, tile, sums[0]);
    const Span steps = first_steps<Config>(geometry, tile);
    if constexpr (Config::sums_in_parts) {
      multiply_in_parts(geometry, multiplier, team);
    } else if constexpr (Config::turns == 2) {
      const u32 first = min(steps.size(), part_steps<Config>(geometry) / 2);
      multiplier.multiply(team.rows, first * Config::stage_depth, sums[0]);
      multiplier.multiply(team.rows, (steps.size() - first) * Config::stage_depth, sums[1]);
    } else {
      multiplier.multiply(team.rows, depth_of<Config>(geometry, steps), sums[0]);
    }
    if constexpr (Config::joins_in_cluster) {
      finisher.finish_in_cluster(sums, tile);
      break;
    } else if (!Config::splits_k || tile.joined == Tile::whole || join_in_memory<float>(geometry.splits, tile, team)) {
      finisher.finish(sums[0], tile);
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
    Ring<Config::stages, Config::stage_barriers>::initialise(
        1 + ((stores_by_thread<Config> ? 1 : 0) + (Config::gathers ? 1 : 0)) * warp_size,
        warps * (warp_size + Config::cluster_columns - 1));
    if constexpr (Config::has_scheduler) TileRing<Config>::initialise_barriers(narrow_loaders + warps, 0);
  } else if (warp == 1 && elect_one()) {
#pragma unroll
    for (int map = 0; map < Config::panels + (Config::gathers ? 0 : 1); ++map) prefetch_map(parameters.maps[map]);
  }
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
    if (warp < narrow_loaders) {
      load_stages<Config, Epilogue>(parameters, warp);
    } else {
      await_previous_kernel<false>();
      if constexpr (Config::has_scheduler) schedule_tiles<Config>(parameters.geometry);
    }
    // Where a ragged product has no tile for the cluster, the other warps count as having come once they exit.
    if (Config::joins_in_cluster && parameters.geometry.splits.parts.value > 1) {
      meet_cluster();
      leave_cluster();
    }
  } else {
    prefetch_narrow_weights<Config, Epilogue>(parameters, warp - warps_per_group);
    __syncwarp();
    if constexpr (shares_registers) grow_registers<Config::math_registers>();
    constexpr u32 group = NarrowThread<Config>::group_threads;
    ScaleTable<Config>::Decoder::template prepare<Config::groups * group>(Config::codebook, threadIdx.x - group);
    await_previous_kernel<false>();
    compute_narrow_tiles<Config, Epilogue>(parameters, {warp - warps_per_group});
  }
}

}  // namespace gemmsmith::device
