#pragma once

// The multiply loop of the `narrow` kernel. It computes Bᵀ·Aᵀ: a *batch* of slices of B is decoded into registers while
// the tensor cores multiply the batch before, and A's rows are the columns of wgmma's result.

#include "cuda/device/common/wgmma.cuh"
#include "cuda/device/narrow/fragments.cuh"

namespace gemmsmith::device {

/// A thread's sum i is of its column `i / 2 % 2`, in the row `i / 4 * 8 + i % 2` from its first.
template <class Config>
using NarrowSums = float[Config::tile_rows / 2];

template <class Config>
class NarrowMultiplier {
  using Stage = NarrowStage<Config>;
  static constexpr int slices = WeightFragments<Config>::slices;
  static constexpr int batches = Config::stage_depth / Config::batch_depth;
  static_assert(batches % 2 == 0, "each batch of a stage always has the same of two sets of registers");

 public:
  GEMMSMITH_DEVICE explicit NarrowMultiplier(NarrowThread<Config> thread)
      : fragments_(thread), leads_(thread.group() == 0) {
    if ((Config::knob & 4) != 0 && !leads_) asm volatile("bar.sync 1, 256;");
  }

  /// There is a loop for each height that a tile may have. The sums of the rows below it are zeros.
  template <int height = Config::tile_rows>
  GEMMSMITH_DEVICE void multiply(u32 rows, u32 steps, NarrowSums<Config>& sums) {
    if constexpr (height == Config::tile_rows) {
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    if constexpr (height > Config::share_rows) {
      if (rows <= height - Config::share_rows) return multiply<height - Config::share_rows>(rows, steps, sums);
    }
    sum_steps(steps, reinterpret_cast<float (&)[height / 2]>(sums));
  }

 private:
  /// The sums of one run of k, which are still to be scaled and added to the totals.
  template <int count>
  struct Partials {
    float at[count] = {};
    float column_scales[2] = {1, 1};
    /// Where this thread's first row has its scale, or `no_row` before the first run.
    u32 row_scales = no_row;

    GEMMSMITH_DEVICE void add_to(float (&totals)[count]) {
      if constexpr ((Config::knob & 2) == 0) wait_for_wgmmas<0>(), pin(at);
#pragma unroll
      for (int i = 0; i < count; i += 4) {
        float2 rows = {1, 1};
        if (Config::scales_rows && row_scales != no_row) rows = shared_at<float2>(row_scales + 8 * i);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          totals[i + j] = fmaf(at[i + j], column_scales[j / 2] * (j % 2 == 0 ? rows.x : rows.y), totals[i + j]);
      }
    }
  };

  template <int count>
  GEMMSMITH_DEVICE void sum_steps(u32 steps, float (&sums)[count]) {
    Partials<count> partials;
    u32 operands[2][slices][4];
    Barrier in_use = ring_.empty();
    u32 step = 0;
#pragma unroll 1
    do {
      ring_.wait_until_full();
      if constexpr (Config::gathers) publish_to_tma();
      const u32 stage = ring_.offset();
      constexpr bool early = (Config::knob & 1) != 0, sync = (Config::knob & 2) != 0;
      if (early) fragments_.load(stage, 0);
#pragma unroll
      for (int batch = 0; batch < batches; ++batch) {
        const u32 k = batch * Config::batch_depth;
        const bool starts_run = Config::promotes && k % Config::promoted_depth == 0;
        if (!early) fragments_.load(stage, k);
        fragments_.decode(k, operands[batch % 2]);
        if constexpr (sync) {
          if (starts_run) {
            start_run(stage, k, partials, sums);
            for (float& x : partials.at) x = 0;
          }
          if (early && batch + 1 < batches) fragments_.load(stage, k + Config::batch_depth);
#pragma unroll
          for (int slice = 0; slice < slices; slice += 2) {
#pragma unroll
            for (int j = 0; j < count / 4; ++j) {
              u32 b[4];
              const u32 at = k + slice * 16;
              load_matrices<false>(
                  shared_address(((stage + swizzled(thread_in_warp() % 8 * 128 + thread_in_warp() / 8 * 16, 128)) ^
                                  (at % 64 * 2)) +
                                 at / 64 * Stage::a_block_bytes + j * 1024),
                  b);
              auto& d = reinterpret_cast<float (&)[4]>((Config::promotes ? partials.at : sums)[4 * j]);
              Config::mma(d, operands[batch % 2][slice], {b[0], b[1]});
              Config::mma(d, operands[batch % 2][slice + 1], {b[2], b[3]});
            }
          }
          if (batch + 1 == batches) release(ring_.empty());
          continue;
        }
        pin(operands[batch % 2]);
        if (starts_run) start_run(stage, k, partials, sums);
        fence_wgmmas();
#pragma unroll
        for (int slice = 0; slice < slices; ++slice) {
          Config::wgmma(Config::promotes ? partials.at : sums, operands[batch % 2][slice],
                        rows_at(stage, k + slice * slice_depth), slice > 0 || !starts_run);
        }
        commit_wgmmas();
        if (early && batch + 1 < batches) fragments_.load(stage, k + Config::batch_depth);
        wait_for_wgmmas<1>();
        if (batch == 0 && step > 0) release(in_use);
      }
      if ((Config::knob & 4) != 0 && leads_ && step == min(steps - 1, Config::knob / 8)) {
        asm volatile("bar.arrive 1, 256;");
        leads_ = false;
      }
      in_use = ring_.empty();
      ring_.advance();
    } while (++step < steps);
    if constexpr (Config::promotes) partials.add_to(sums);
    if constexpr ((Config::knob & 2) != 0) return;
    wait_for_all_wgmmas();
    pin(sums);
    release(in_use);
  }

  template <int count>
  GEMMSMITH_DEVICE void start_run(u32 stage, u32 k, Partials<count>& partials, float (&totals)[count]) const {
    partials.add_to(totals);
    if constexpr (Config::scaling == Scaling::promoted) {
      partials.column_scales[0] = __uint_as_float(fragments_.entry().at[0]);
      partials.column_scales[1] = __uint_as_float(fragments_.entry().at[1]);
    }
    partials.row_scales =
        stage + Stage::row_scales + 4 * (k / Config::promoted_depth * Config::tile_rows + thread_in_warp() % 4 * 2);
  }

  /// The descriptor of A's slice at `k`.
  static GEMMSMITH_DEVICE u64 rows_at(u32 stage, u32 k) {
    const u32 offset = k / stage_depth * Stage::a_block_bytes + k % stage_depth * 2;
    return descriptor_top(line_bytes) | ((shared_address(stage) & 0x3FFFF) / 16 + offset / 16);
  }

  /// Each thread tells its own block, which racecheck can follow, and one the block that shares A with it.
  static GEMMSMITH_DEVICE void release(Barrier empty) {
    empty.arrive();
    if (Config::cluster_columns > 1 && thread_in_warp() == 0) empty.arrive_in(ClusterPlace<Config>::own().column ^ 1);
  }

  WeightFragments<Config> fragments_;
  NarrowRing<Config> ring_;
  bool leads_;
};

}  // namespace gemmsmith::device
