#pragma once

// The `blackwell` kernel: one persistent block per SM, alone or in a pair that shares a tile. The first group's warps
// load operands, issue instructions, find tiles and load vectors. The other two groups take one buffer of sums from
// tensor memory through `hopper`'s epilogue, while the tensor cores fill the other.

#include "cuda/device/blackwell/issuer.cuh"
#include "cuda/device/blackwell/loader.cuh"
#include "cuda/device/hopper/epilogue.cuh"

namespace gemmsmith::device {

template <class C>
concept BlackwellConfig = PipelineConfig<C> && requires {
  has(C::kind, C::a_type, C::b_type, C::tensor_columns);
  has(C::cancels);  // Whether the grid has a cluster for each tile, and those that run take the others' over.
};

/// A warp's rows of one buffer. A load of 16 lanes gives threads the same elements as a wgmma does.
template <class Config>
struct TensorSums {
  u32 address;

  template <int count>
  GEMMSMITH_DEVICE void take(u32 chunk, float (&sums)[count]) const {
    constexpr int loads = count / 8, per_panel = loads / Config::panels;
    u32 words[loads][8];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const u32 panel = i / per_panel * (Config::tile_columns / Config::panels);
      tcgen05::ld_16x256b_x2(address + panel + (chunk * per_panel + i % per_panel) * 16, words[i]);
    }
    tcgen05::wait_ld(words);
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] = __uint_as_float(words[i / 8][i % 8]);
  }
};

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void finish_tiles(const Parameters& parameters, MathWarp<Config> warp, u32 memory) {
  TileFinisher<Config, Epilogue> finisher(parameters, warp);
  SumsRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry);
  Tile tile;
  for (bool more = tiles.first(tile); more; ring.advance(), more = tiles.next(tile)) {
    finisher.prefetch(tile);
    ring.wait_until_full();
    tcgen05::fence_after_thread_sync();
    const u32 own = tensor_address(warp.first_row(0), BlackwellStage<Config>::sums_column(ring.slot()));
    finisher.finish(TensorSums<Config>{memory + own}, tile);
    tcgen05::fence_before_thread_sync();
    __syncwarp();
    if (elect_one()) Config::cluster_rows > 1 ? ring.empty().arrive_in(0) : ring.empty().arrive();
    __syncwarp();
  }
  finisher.end();
}

/// The tile of a cluster that has not started, and now never will. `sent` counts this cluster's tiles so far.
template <class Config>
GEMMSMITH_DEVICE u32 cancel_cluster(u32 sent) {
  using Own = OwnMemory<Config>;
  const Barrier answered = Barrier::at(Own::response_barrier, 0);
  TileRing<Config>::demand().wait((sent - 1) % 2);
  if (elect_one()) {
    answered.arrive_expecting(sizeof(uint4));
    tcgen05::try_cancel(shared_address(Own::response), answered.address);
  }
  answered.wait((sent - 1) % 2);
  const u32 block = tcgen05::query_cancel(shared_at<uint4>(Own::response));
  publish_to_tma();
  __syncwarp();
  return block == ~0U ? block : block / Config::cluster_rows;
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void feed_tiles(const Parameters& parameters, u32 warp, u32 memory) {
  using Group = LoaderGroup<Config>;
  const Geometry& geometry = parameters.geometry;
  if (warp == 0) {
    load_tiles<Config, Epilogue>(parameters);
  } else if (warp == 1) {
    Issuer<Config> issuer(geometry, memory);
    TileSchedule<Config> tiles(geometry);
    Tile tile;
    for (bool more = tiles.first(tile); more; more = tiles.next(tile)) issuer.multiply(tile);
  } else if (warp < Group::first_vector_warp) {
    if constexpr (Config::cancels) {
      schedule_tiles<Config>(geometry, [](u32, u32 sent) { return cancel_cluster<Config>(sent); });
    } else if constexpr (Config::has_scheduler) {
      schedule_tiles<Config>(geometry);
    }
  } else if constexpr (Group::vector_warps > 0) {
    load_vectors<Config, Epilogue>(parameters);
  }
}

/// All of a tile's threads meet, and what each has done with tensor memory is ordered before what any does next.
template <class Config>
GEMMSMITH_DEVICE void meet_tile() {
  __syncwarp();
  tcgen05::fence_before_thread_sync();
  Config::cluster_rows > 1 ? tcgen05::sync_cluster() : tcgen05::sync_block();
  tcgen05::fence_after_thread_sync();
}

/// Returns the address of the block's tensor memory.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE u32 prepare_blackwell_block(const Parameters& parameters, u32 warp) {
  if (warp == 0 && elect_one()) {
    Issuer<Config>::initialise_barriers();
    TileFinisher<Config, Epilogue>::initialise_barriers();
    using Group = LoaderGroup<Config>;
    if constexpr (Config::has_scheduler)
      TileRing<Config>::initialise_barriers(Group::operand_warps + Group::vector_warps + math_warps, 0);
    if constexpr (Config::cancels) Barrier::at(OwnMemory<Config>::response_barrier, 0).initialise(1);
    fence_new_barriers();
  } else if (warp == 2 && elect_one()) {
#pragma unroll
    for (int map = 0; map < Config::first_edge_map; ++map) prefetch_map(parameters.maps[map]);
  }
  // A pair allocates together, so both blocks must have started.
  if constexpr (Config::cluster_rows > 1) meet_tile<Config>();
  if (warp == 1) {
    tcgen05::alloc<Config::cluster_rows>(shared_address(OwnMemory<Config>::allocation), Config::tensor_columns);
    tcgen05::relinquish_alloc_permit<Config::cluster_rows>();
  }
  meet_tile<Config>();
  return shared_at<u32>(OwnMemory<Config>::allocation);
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void blackwell_kernel(const Parameters& parameters) {
  static_assert(BlackwellConfig<Config> && Config::tile_rows == tensor_lanes && Config::cluster_columns == 1);
  const u32 warp = warp_in_block();
  const u32 memory = prepare_blackwell_block<Config, Epilogue>(parameters, warp);
  await_previous_kernel();
  if (warp < warps_per_group) {
    feed_tiles<Config, Epilogue>(parameters, warp, memory);
  } else {
    finish_tiles<Config, Epilogue>(parameters, {warp - warps_per_group}, memory);
  }
  meet_tile<Config>();
  if (warp == 1) tcgen05::dealloc<Config::cluster_rows>(memory, Config::tensor_columns);
}

}  // namespace gemmsmith::device
