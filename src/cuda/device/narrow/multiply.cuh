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
  /// Whether to skip what a last stage has past K. The test costs 1%, and it is experts that have short and odd K.
  static constexpr bool ends_early = Config::stage_depth == 256 && Config::ragged == Ragged::rows;
  static_assert(batches % 2 == 0, "each batch of a stage always has the same of two sets of registers");

 public:
  GEMMSMITH_DEVICE explicit NarrowMultiplier(NarrowThread<Config> thread)
      : fragments_(thread, ring_.address(Config::codebook)), k_group_(thread.k_group()) {
    if constexpr (Config::cluster_columns > 1)
      to_peer_ =
          __shfl_sync(~0U, address_in(ClusterPlace<Config>::own().column ^ 1, ring_.address(0)) - ring_.address(0), 0);
  }

  /// Sums `depth` k, or to the end of their last stage. There is a loop for each height that a tile may have. The sums
  /// of the rows below it are zeros.
  template <int height = Config::tile_rows>
  GEMMSMITH_DEVICE void multiply(u32 rows, u32 depth, NarrowSums<Config>& sums) {
    if constexpr (height == Config::tile_rows) {
#pragma unroll
      for (float& each : sums) each = 0;
      if (Config::turns > 1 && depth == 0) return;
    }
    constexpr int lower = height_below(height, Config::tile_rows, Config::share_rows);
    if constexpr (lower > 0) {
      if (rows <= lower) return multiply<lower>(rows, depth, sums);
    }
    sum(depth, reinterpret_cast<float (&)[height / 2]>(sums));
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
      wait_for_wgmmas<0>();
      pin(at);
#pragma unroll
      for (int i = 0; i < count; i += 4) {
        float2 rows = {1, 1};
        if (Config::scales_rows && row_scales != no_row) rows = shared_object<float2>(row_scales + 8 * i);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          totals[i + j] = fmaf(at[i + j], column_scales[j / 2] * (j % 2 == 0 ? rows.x : rows.y), totals[i + j]);
      }
    }
  };

  template <int count>
  GEMMSMITH_DEVICE void sum(u32 depth, float (&sums)[count]) {
    Partials<count> partials;
    const Barrier in_use = start_wgmmas(depth, partials, sums);
    if constexpr (Config::promotes) partials.add_to(sums);
    wait_for_all_wgmmas();
    pin(sums);
    release(in_use);
  }

  /// Returns the barrier of the last stage, which they may still be reading.
  template <int count>
  GEMMSMITH_DEVICE Barrier start_wgmmas(u32 left, Partials<count>& partials, float (&sums)[count]) {
    u32 operands[2][slices][4];
    Barrier in_use = ring_.empty();
    bool has_used = false;
#pragma unroll 1
    do {
      ring_.wait_until_full();
      if constexpr (Config::gathers) publish_to_tma();
      const u32 stage = ring_.stage(k_group_);
      fragments_.load(stage, 0);
      const bool lacks_gain = Config::scaling == Scaling::power && __any_sync(~0U, ring_.lacks_gain(k_group_) != 0);
#pragma unroll
      for (int batch = 0; batch < batches; ++batch) {
        const u32 k = batch * Config::batch_depth;
        const bool starts_run = Config::promotes && k % Config::promoted_depth == 0;
        fragments_.decode(k, lacks_gain, operands[batch % 2]);
        pin(operands[batch % 2]);
        const auto entry = fragments_.entry();
        if (batch + 1 < batches) fragments_.load(stage, k + Config::batch_depth);
        if (starts_run) start_run(stage, k, entry, partials, sums);
        fence_wgmmas();
#pragma unroll
        for (int slice = 0; slice < slices; ++slice) {
          Config::wgmma(Config::promotes ? partials.at : sums, operands[batch % 2][slice],
                        rows_at(stage, k + slice * slice_depth), slice > 0 || !starts_run);
        }
        commit_wgmmas();
        wait_for_wgmmas<1>();
        if (batch == 0) release(in_use, has_used);
        const u32 done = k + Config::batch_depth;
        if (ends_early && done % 64 == 0 && batch + 1 < batches && left <= done) {
          return leave_stage();
        }
      }
      in_use = leave_stage();
      has_used = true;
      left -= min(left, Config::stage_depth);
    } while (left > 0);
    return in_use;
  }

  GEMMSMITH_DEVICE Barrier leave_stage() {
    const Barrier empty = ring_.empty();
    ring_.advance();
    return empty;
  }

  template <int count>
  static GEMMSMITH_DEVICE void start_run(u32 stage, u32 k, const typename ScaleTable<Config>::Entry& entry,
                                         Partials<count>& partials, float (&totals)[count]) {
    partials.add_to(totals);
    if constexpr (Config::scaling == Scaling::promoted) {
      partials.column_scales[0] = __uint_as_float(entry.at[0]);
      partials.column_scales[1] = __uint_as_float(entry.at[1]);
    }
    partials.row_scales =
        stage + Stage::row_scales + 4 * (k / Config::promoted_depth * Config::tile_rows + thread_in_warp() % 4 * 2);
  }

  /// The descriptor of A's slice at `k`.
  static GEMMSMITH_DEVICE u64 rows_at(u32 stage, u32 k) {
    const u32 offset = k / stage_depth * Stage::a_block_bytes + k % stage_depth * 2;
    return (descriptor_top(line_bytes) | (stage & 0x3FFFF) / 16) + offset / 16;
  }

  /// Each thread tells its own block, which racecheck can follow, and one the block that shares A with it.
  GEMMSMITH_DEVICE void release(Barrier empty, bool was_used = true) const {
    // Where this branches, ptxas may serialise the wgmmas.
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(empty.address),
        "r"(u32{was_used})
        : "memory");
    if constexpr (Config::cluster_columns > 1) {
      asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                       empty.address + to_peer_),
                   "r"(u32{was_used && thread_in_warp() == 0})
                   : "memory");
    }
  }

  NarrowRing<Config> ring_;
  WeightFragments<Config> fragments_;
  u32 k_group_;
  /// What turns an address of this block into the same one of the other.
  u32 to_peer_ = 0;
};

}  // namespace gemmsmith::device
