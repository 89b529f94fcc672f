#pragma once

// The `hopper` kernel: one persistent block per SM, with a group of warps that loads and two that multiply.
// A fourth expands narrow weights.

#include "hopper_epilogue.cuh"
#include "hopper_expand.cuh"
#include "hopper_loader.cuh"
#include "hopper_multiply.cuh"
#include "hopper_schedule.cuh"
#include "hopper_vectors.cuh"

namespace gemmsmith::device {

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void prepare_block(const Parameters& parameters, u32 warp) {
  if (warp == 0 && elect_one()) {
    Multiplier<Config>::initialise_barriers();
    TileFinisher<Config, Epilogue>::initialise_barriers();
    if constexpr (Config::has_scheduler) TileRing<Config>::initialise_barriers();
  } else if (warp == 1 && elect_one()) {
#pragma unroll
    for (int map = 0; map < Config::first_edge_map; ++map) prefetch_map(parameters.maps[map]);
  }
  publish_barriers<ClusterPlace<Config>::size>();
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
    finisher.prefetch(tile);
    multiplier.multiply(tile, sums);
    finisher.finish(sums, tile);
    more = tiles.next(tile);
    if constexpr (Config::ping_pong) pass_over();
  }
  if constexpr (Config::ragged == Ragged::rows) {
    zero_unused_rows<typename Epilogue::Outputs>(parameters, warp.index, math_warps);
    zero_unused_rows<typename Epilogue::OutputScales>(parameters, warp.index, math_warps);
  }
  finisher.drain();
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
  // Asking for more registers than the block was launched with compiles, and then waits for ever.
  static_assert(Config::loader_registers + 2 * Config::math_registers + Config::expander_registers <=
                (Config::expands ? 4 * 128 : 3 * 168));
  const u32 warp = warp_in_block();
  prepare_block<Config, Epilogue>(parameters, warp);

  if (warp < warps_per_group) {
    shrink_registers<Config::loader_registers>();
    if (warp == 1) prefetch_weights<Config>(parameters);
    __syncwarp();
    await_previous_kernel();
    supply_tiles<Config, Epilogue>(parameters, warp);
  } else if (Config::expands && warp >= warps_per_group + math_warps) {
    if constexpr (Config::expands) {
      shrink_registers<Config::expander_registers>();
      await_previous_kernel();
      expand_weights<Config, Epilogue>(parameters);
    }
  } else {
    grow_registers<Config::math_registers>();
    await_previous_kernel();
    compute_tiles<Config, Epilogue>(parameters, {warp - warps_per_group});
  }
}

}  // namespace gemmsmith::device
