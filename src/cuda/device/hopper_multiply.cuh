#pragma once

// The multiply loop of the `hopper` kernel.

#include "hopper_operands.cuh"

namespace gemmsmith::device {

/// One thread's accumulators.
template <class Config>
struct Sums {
  static constexpr int slabs = MathWarp<Config>::slabs;
  static constexpr int per_slab = Config::tile_columns / 2;
  float at[slabs][per_slab];
};

template <class Config>
class Multiplier {
  using Layout = Stage<Config>;
  using Place = ClusterPlace<Config>;

 public:
  /// A stage is free once every warp has left it in each block to which this block's loader sends a part of it.
  static GEMMSMITH_DEVICE void initialise_barriers() {
    StageRing<Config>::initialise(1 + (Config::gathers ? LoaderGroup<Config>::operand_warps * warp_size : 0),
                                  MathWarp<Config>::per_tile * (Config::cluster_rows + Config::cluster_columns - 1));
  }

  GEMMSMITH_DEVICE Multiplier(const Geometry& geometry, MathWarp<Config> warp) : geometry_(geometry), warp_(warp) {
    if (warp.first_tile() != 0) warp.pass_turn();
  }

  /// For a tile of the other group's.
  GEMMSMITH_DEVICE void pass_over(const Tile& tile) { ring_.advance(TileWork<Config>{geometry_, tile}.steps()); }

  /// Sums the slabs of `tile` that this warp's group has. The sums of the others are left as they were.
  GEMMSMITH_DEVICE void multiply(const Tile& tile, Sums<Config>& sums) {
    // The turn comes first: a barrier's parity cannot tell this lap from the one after next.
    warp_.take_turn();
    choose_loop<Sums<Config>::slabs>({geometry_, tile}, warp_.slabs_to_multiply(tile), sums);
    pin(sums);
  }

 private:
  template <u32 most>
  GEMMSMITH_DEVICE void choose_loop(TileWork<Config> work, u32 slabs, Sums<Config>& sums) {
    if constexpr (Config::ragged == Ragged::rows && most > 0) {
      if (slabs < most) return choose_loop<most - 1>(work, slabs, sums);
    }
    loop<most>(work, sums);
  }

  template <u32 slabs>
  GEMMSMITH_DEVICE void loop(TileWork<Config> work, Sums<Config>& sums) {
    constexpr bool ends_short = Config::ragged == Ragged::depth;
    const u32 whole_steps = work.steps() - (ends_short ? 1 : 0);
    Barrier in_use = ring_.empty();
#pragma unroll 1
    for (u32 step = 0; step < whole_steps; ++step) take_step<slabs, true>(sums, step, stage_parts, in_use);
    if constexpr (ends_short) take_step<slabs, false>(sums, whole_steps, work.parts(whole_steps), in_use);
    warp_.pass_turn();
    wait_for_all();
    release(in_use);
  }

  /// Starts multiplying the next stage, and releases the one before.
  template <u32 slabs, bool whole>
  GEMMSMITH_DEVICE void take_step(Sums<Config>& sums, u32 step, u32 parts, Barrier& in_use) {
    ring_.wait_until_full();
    if constexpr (Config::gathers) publish_to_tma();
    const u64 a = Layout::A::descriptor(Layout::a(ring_.slot()) + warp_.first_slab() * slab_bytes);
    const u64 b = Layout::Panel::descriptor(Layout::b(ring_.slot()));
#pragma unroll(whole ? stage_parts : 1)
    for (u32 part = 0; part < parts; ++part) {
      if (!whole || part == 0) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int slab = 0; slab < int{slabs}; ++slab) {
        // A tile's first wgmma overwrites the sums, so they need no zeroing.
        Config::wgmma(sums.at[slab], a + slab * warp_.slab_stride * slab_bytes / 16 + part * Layout::A::descriptor_step,
                      b + part * Layout::Panel::descriptor_step, part > 0 || step > 0);
      }
      if (!whole || part + 1 == parts) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step > 0) release(in_use);
    in_use = ring_.empty();
    ring_.advance();
  }

  /// The branch is never taken, but it ends the basic block. Within one, ptxas 13.0 may merge two conversions of sums
  /// into one instruction that it no longer orders after the wait, with no warning.
  static GEMMSMITH_DEVICE void wait_for_all() {
    asm volatile(
        "{.reg .pred p; .reg .b32 bytes;\n"
        "again: wgmma.wait_group.sync.aligned 0;\n"
        "mov.u32 bytes, %dynamic_smem_size; setp.eq.u32 p, bytes, 0; @p bra.uni again;}" ::
            : "memory");
  }

  /// Thread r tells block r, if that one writes into this block's stages.
  static GEMMSMITH_DEVICE void release(Barrier empty) {
    const u32 rank = thread_in_warp();
    if constexpr (Place::size == 1) {
      if (rank == 0) empty.arrive();
    } else {
      const u32 writers = Place::own().same_row() | Place::own().same_column();
      if ((writers >> rank & 1) != 0) empty.arrive_in(rank);
    }
  }

  /// Keeps the compiler from moving readers of the sums above the wait for them.
  static GEMMSMITH_DEVICE void pin(Sums<Config>& sums) {
#pragma unroll
    for (auto& slab : sums.at) {
#pragma unroll
      for (float& sum : slab) asm volatile("" : "+f"(sum)::"memory");
    }
  }

  const Geometry& geometry_;
  MathWarp<Config> warp_;
  StageRing<Config> ring_;
};

}  // namespace gemmsmith::device
