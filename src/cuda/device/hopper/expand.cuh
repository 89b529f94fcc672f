#pragma once

// A fourth group of warps, for narrow weights: it writes the stage that TMA would have. Each of the SM's warp
// schedulers has only one of these warps, so no other hides its latencies, and every instruction counts.

#include "cuda/device/common/expander.cuh"
#include "cuda/device/hopper/operands.cuh"
#include "cuda/device/hopper/schedule.cuh"

namespace gemmsmith::device {

/// Waiting for one of a thread's loads waits for all. So it moves what has arrived before it starts more loads.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void expand_weights(const Parameters& parameters) {
  using TileExpander = Expander<Config, Epilogue, warps_per_group * warp_size>;
  constexpr u32 at_once = TileExpander::steps_at_once;
  StageRing<Config> ring(parameters.geometry);
  TileSchedule<Config> tiles(parameters.geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; more = tiles.next(tile)) {
    const Span steps = TileWork<Config>{parameters.geometry, tile}.step_span();
    const TileExpander expander(parameters, tile);
    typename TileExpander::Loaded coming[at_once], loaded[at_once];
#pragma unroll
    for (u32 i = 0; i < at_once; ++i) expander.fetch(steps.begin + i, coming[i]);
#pragma unroll 1
    for (u32 step = steps.begin; step < steps.end; step += at_once) {
#pragma unroll
      for (u32 i = 0; i < at_once; ++i) loaded[i] = coming[i];
#pragma unroll
      for (u32 i = 0; i < at_once; ++i) expander.fetch(step + at_once + i, coming[i]);
#pragma unroll
      for (u32 i = 0; i < at_once; ++i) {
        if (step + i == steps.end) break;
        ring.wait_until_empty();
        TileExpander::write(loaded[i], ring.offset() + Stage<Config>::a_bytes);
        // The fence for wgmma is left to those who multiply. Here it would wait for the next steps' loads.
        __syncwarp();
        // A cluster's join later reads this memory, and racecheck sees that order only if each writer arrives.
        if (Config::joins_in_cluster || elect_one()) ring.full().arrive();
        ring.advance();
      }
    }
  }
}

}  // namespace gemmsmith::device
