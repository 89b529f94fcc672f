#pragma once

// The warp that hands stages to the tensor cores. In a pair only the first block's issues instructions, for both. The
// second block's tells it when that block's stage is ready.

#include "cuda/device/blackwell/stage.cuh"
#include "cuda/device/common/schedule.cuh"

namespace gemmsmith::device {

template <class Config>
class Issuer {
  using Stage = BlackwellStage<Config>;
  static constexpr int blocks = Stage::blocks;

 public:
  /// A stage is full once its loader has said what TMA brings, and every thread's scales have landed.
  static GEMMSMITH_DEVICE void initialise_barriers() {
    const u32 peers = Stage::rank() == 0 ? blocks - 1 : 0;
    BlackwellRing<Config>::initialise(1 + (Stage::words > 0 ? warp_size : 0) + peers, 1);
    SumsRing<Config>::initialise(1, blocks * math_warps);
  }

  GEMMSMITH_DEVICE Issuer(const Geometry& geometry, u32 memory) : geometry_(geometry), memory_(memory) {}

  GEMMSMITH_DEVICE void multiply(const Tile& tile) {
    const bool leads = Stage::rank() == 0;
    const TileWork<Config> work{geometry_, tile};
    const u32 steps = work.steps();
    if (leads) sums_.wait_until_empty();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      if constexpr (Config::cuts_steps) {
        if (work.is_short(step)) clear_lines(tile.terms.size() - step * stage_depth, work.slices(step) * slice_depth);
      }
      if (Stage::words > 0 || work.is_short(step)) {
        publish_to_tma();
        // What threads wrote passes from the second block to the first, and the barrier's own scope is one block.
        if constexpr (blocks > 1) asm volatile("fence.acq_rel.cluster;" ::: "memory");
      }
      __syncwarp();
      tcgen05::fence_after_thread_sync();
      if (elect_one()) leads ? issue(step > 0, work.slices(step)) : ring_.full().arrive_in(0);
      __syncwarp();
    }
    if (leads && elect_one()) tcgen05::commit<blocks>(sums_.full().address);
    __syncwarp();
    sums_.advance();
  }

 private:
  GEMMSMITH_DEVICE u32 stage() const { return ring_.slot() * Config::stage_bytes; }

  /// In both operands, since what the next group has there may be NaN. A swizzle keeps each line's bytes within it.
  GEMMSMITH_DEVICE void clear_lines(u32 first, u32 end) const {
    const auto clear = [&](u32 start, u32 bytes, u32 swizzle) {
#pragma unroll 1
      for (u32 box = start; box < start + bytes; box += stage_depth * swizzle) {
#pragma unroll 1
        for (u32 at = first * swizzle + 16 * thread_in_warp(); at < end * swizzle; at += 16 * warp_size)
          shared_at<uint4>(box + at) = {};
      }
    };
    clear(stage(), Stage::b, line_bytes);
    clear(stage() + Stage::b, Stage::a_scales - Stage::b, Config::b_swizzle);
  }

  GEMMSMITH_DEVICE void issue(bool adds, u32 slices) const {
    constexpr MmaShape shape{Config::kind,         Config::a_type,    Config::b_type,   blocks * tensor_lanes,
                             Config::tile_columns, Config::a_k_major, Config::b_k_major};
    const u32 start = shared_address(stage());
    const auto sheet = [&](u32 index) { return memory_ + Stage::sheet_column(ring_.slot(), index); };
#pragma unroll
    for (int i = 0; i < int{2 * Stage::words}; ++i)
      tcgen05::cp_32x128b_warpx4<blocks>(sheet(i), sheet_descriptor(start + Stage::a_scales + i * sheet_bytes));
#pragma unroll
    for (u32 slice = 0; slice < stage_slices; ++slice) {
      if (slice == slices) break;
      const u32 word = slice * Stage::words / 4;
      tcgen05::mma<blocks, Config::kind>(
          memory_ + Stage::sums_column(sums_.slot()), operand_descriptor(start, Config::a_k_major, line_bytes, slice),
          operand_descriptor(start + Stage::b, Config::b_k_major, Config::b_swizzle, slice), shape.descriptor(slice),
          adds || slice > 0, sheet(word), sheet(Stage::words + word));
    }
    tcgen05::commit<blocks>(ring_.empty().address);
  }

  const Geometry& geometry_;
  u32 memory_;
  BlackwellRing<Config> ring_;
  SumsRing<Config> sums_;
};

}  // namespace gemmsmith::device
