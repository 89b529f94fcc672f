#pragma once

// The `hopper` kernel: one persistent block per SM, with a group of warps that loads and two that multiply.

#include "cuda/device/hopper/epilogue.cuh"
#include "cuda/device/hopper/join.cuh"
#include "cuda/device/hopper/loader.cuh"
#include "cuda/device/hopper/multiply.cuh"
#include "cuda/device/hopper/vectors.cuh"

namespace gemmsmith::device {

/// It also has a function `wgmma` for `wgmma_columns`, or if the tile is elastic `wgmmas`: see `Skeleton`.
template <class C>
concept HopperConfig = PipelineConfig<C> && requires {
  has(C::loader_registers, C::math_registers);
  has(C::streams_a, C::holds_a);                // Whether A has the weights, and whether it passes through registers.
  has(C::a_has_edge, C::b_has_edge);            // Whether it has an edge map.
  has(C::wgmma_columns, C::columns_per_scale);  // See scales.cuh.
};

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void prepare_block(const Parameters& parameters, u32 warp) {
  if (warp == 0 && elect_one()) {
    Multiplier<Config>::initialise_barriers();
    TileFinisher<Config, Epilogue>::initialise_barriers();
    using Group = LoaderGroup<Config>;
    if constexpr (Config::has_scheduler)
      TileRing<Config>::initialise_barriers(Group::copy_warps + Group::vector_warps + math_warps,
                                            Group::first_copy_warp);
    if constexpr (Config::joins_in_cluster)
      ClusterJoin<Config>::initialise_barriers(parameters.geometry.splits.parts.value);
  } else if (warp == 1 && elect_one()) {
#pragma unroll
    for (int map = 0; map < Config::first_edge_map; ++map) prefetch_map(parameters.maps[map]);
  }
  publish_barriers<(ClusterPlace<Config>::size > 1 || Config::joins_in_cluster)>();
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void compute_tiles(const Parameters& parameters, MathWarp<Config> warp) {
  Multiplier<Config> multiplier(parameters.geometry, warp);
  TileFinisher<Config, Epilogue> finisher(parameters, warp);
  TileSchedule<Config> tiles(parameters.geometry);
  Tile tile;
  bool more = tiles.first(tile);
  // In ping-pong, every other tile is the other group's.
  const auto pass_over = [&] {
    if (!more) return;
    multiplier.pass_over(tile);
    more = tiles.next(tile);
  };
  if (warp.first_tile() != 0) pass_over();
  while (more) {
    Sums<Config> sums;
    const bool is_whole = !Config::splits_k || tile.joined == Tile::whole;
    if (is_whole) finisher.prefetch(tile);
    multiplier.multiply(tile, sums);
    if (is_whole || join_parts(parameters.geometry, tile, warp, sums)) {
      if (!is_whole) finisher.prefetch(tile);
      finisher.finish(sums, tile);
    } else {
      finisher.pass_over();
    }
    more = tiles.next(tile);
    if constexpr (Config::ping_pong) pass_over();
  }
  finisher.end();
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void supply_tiles(const Parameters& parameters, u32 warp) {
  using Group = LoaderGroup<Config>;
  if (warp == 0 && Group::first_copy_warp > 0) {
    if (elect_one()) load_operands<Config, Epilogue, false>(parameters, warp);
  } else if (warp < Group::operand_warps) {
    if constexpr (Group::copies_by_thread) load_operands<Config, Epilogue, true>(parameters, warp);
  } else if (warp < Group::first_vector_warp) {
    if constexpr (Config::has_scheduler) schedule_tiles<Config>(parameters.geometry);
  } else if constexpr (Group::vector_warps > 0) {
    load_vectors<Config, Epilogue>(parameters);
  }
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void hopper_kernel(const Parameters& parameters) {
  static_assert(HopperConfig<Config>);
  // Asking for more registers than the block was launched with compiles, and then waits for ever.
  static_assert(Config::loader_registers + 2 * Config::math_registers <= 3 * 168);
  const u32 warp = warp_in_block();
  prepare_block<Config, Epilogue>(parameters, warp);

  if (warp < warps_per_group) {
    shrink_registers<Config::loader_registers>();
    if (warp == 1) prefetch_weights<Config>(parameters);
    __syncwarp();
    await_previous_kernel();
    supply_tiles<Config, Epilogue>(parameters, warp);
  } else {
    grow_registers<Config::math_registers>();
    await_previous_kernel();
    compute_tiles<Config, Epilogue>(parameters, {warp - warps_per_group});
  }
}

}  // namespace gemmsmith::device
