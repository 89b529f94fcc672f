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
    StageRing<Config>::initialise(1, MathWarp<Config>::per_tile * (Config::cluster_rows + Config::cluster_columns - 1));
  }

  GEMMSMITH_DEVICE Multiplier(MathWarp<Config> warp, u32 steps) : warp_(warp), steps_(steps) {
    if (warp.first_tile() == 0) return;
    ring_.advance(steps);
    warp.pass_turn();
  }

  /// Sums the next tile of this warp's group.
  GEMMSMITH_DEVICE void multiply(Sums<Config>& sums) {
    // The turn comes first: a barrier's parity cannot tell this lap from the one after next.
    warp_.take_turn();
    Barrier in_use = ring_.empty();
#pragma unroll 1
    for (u32 step = 0; step < steps_; ++step, ring_.advance()) {
      ring_.wait_until_full();
      issue(sums, step);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (step > 0) release(in_use);
      in_use = ring_.empty();
    }
    warp_.pass_turn();
    if constexpr (Config::ping_pong) ring_.advance(steps_);
    wait_for_all();
    release(in_use);
    pin(sums);
  }

 private:
  GEMMSMITH_DEVICE void issue(Sums<Config>& sums, u32 step) const {
    constexpr u32 slab_bytes = slab_rows * stage_depth * operand_bytes;
    const u64 a = Layout::A::descriptor(Layout::a(ring_.slot()) + warp_.first_slab() * slab_bytes);
    const u64 b = Layout::Panel::descriptor(Layout::b(ring_.slot()));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (u32 part = 0; part < stage_depth / 16; ++part) {
#pragma unroll
      for (u32 slab = 0; slab < sums.slabs; ++slab) {
        // A tile's first wgmma overwrites the sums, so they need no zeroing.
        Config::wgmma(sums.at[slab], a + slab * slab_bytes / 16 + part * Layout::A::descriptor_step,
                      b + part * Layout::Panel::descriptor_step, part > 0 || step > 0);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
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

  MathWarp<Config> warp_;
  u32 steps_;
  StageRing<Config> ring_;
};

}  // namespace gemmsmith::device
