#pragma once

// The multiply loop of the `portable` kernel. While a warp multiplies one slice of k, it reads the next from shared
// memory, and copies a share of a later step into the stage that all warps have left.

#include "cuda/device/portable/fragments.cuh"
#include "cuda/device/portable/loader.cuh"

namespace gemmsmith::device {

/// Moves one step's sums, times their scales, to the totals.
template <class Config>
class StepScales {
  using Totals = WarpSums<Config, typename Config::Sum>;

 public:
  GEMMSMITH_DEVICE void read(u32 stage) {
#pragma unroll
    for (int i = 0; i < 2 * Totals::lefts; ++i)
      left_[i] = scale<Left<Config>>(stage, Totals::left_index(i / 2, i % 2 * 2));
#pragma unroll
    for (int i = 0; i < 2 * Totals::rights; ++i)
      right_[i] = scale<Right<Config>>(stage, Totals::right_index(i / 2, i % 2));
  }

  GEMMSMITH_DEVICE void promote(WarpSums<Config, typename Config::Partial>& partials, Totals& totals) const {
#pragma unroll
    for (int index = 0; index < Totals::lefts * Totals::rights * 4; ++index) {
      const int i = index / 4 / Totals::rights, j = index / 4 % Totals::rights, n = index % 4;
      auto& total = totals.at[i][j][n];
      if constexpr (Config::scales_rows || Config::scales_columns) {
        total = fmaf(partials.at[i][j][n], left_[2 * i + n / 2] * right_[2 * j + n % 2], total);
      } else {
        total += static_cast<typename Config::Sum>(partials.at[i][j][n]);
      }
      partials.at[i][j][n] = 0;
    }
  }

 private:
  template <class Side>
  static GEMMSMITH_DEVICE float scale(u32 stage, u32 index) {
    return Side::has_scales ? shared_at<float>(stage + Side::scales + 4 * index) : 1;
  }

  float left_[2 * Totals::lefts] = {};
  float right_[2 * Totals::rights] = {};
};

/// Returns a warp's sums. No copy is in flight afterwards, so all of shared memory may be reused.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE WarpSums<Config, typename Config::Sum> multiply_tile(const Parameters& parameters, const Tile& tile) {
  constexpr u32 slices = SliceOperands<Config>::slices;
  constexpr u32 ahead = Config::stages - 1;
  StageLoader<Config, Epilogue> loader(parameters, tile);
  const Span steps = loader.steps();
#pragma unroll 1
  for (u32 i = 0; i < ahead; ++i) loader.load(steps.begin + i, i * Config::stage_bytes);

  // A step's last slice is multiplied after the next step's barrier, and so hides the first reads that follow it.
  WarpSums<Config, typename Config::Sum> sums;
  WarpSums<Config, typename Config::Partial> partials;
  StepScales<Config> scales;
  SliceOperands<Config> operands[2];
  const auto multiply = [&](const SliceOperands<Config>& slice, bool ends_step) {
    if constexpr (Config::promotes) {
      slice.multiply(partials);
      if (ends_step) scales.promote(partials, sums);
    } else {
      slice.multiply(sums);
    }
  };
  u32 stage = 0;
  u32 free_stage = ahead * Config::stage_bytes;
#pragma unroll 1
  for (u32 step = steps.begin; step < steps.end; ++step) {
    loader.template wait<ahead - 1>();
#pragma unroll
    for (u32 slice = 0; slice < slices; ++slice) {
      operands[slice % 2].load(stage, slice);
      if (slice + 1 < slices) loader.load(step + ahead, free_stage, slice, slices - 1);
      multiply(operands[(slice + 1) % 2], slice == 0);
      // Given all slices at once, ptxas starts more of their sums than it has registers for.
      if ((Config::is_tf32x3 || Config::promotes) && slice == 1) end_basic_block(step, slice);
    }
    scales.read(stage);
    free_stage = stage;
    stage = stage == ahead * Config::stage_bytes ? 0 : stage + Config::stage_bytes;
  }
  multiply(operands[1], true);
  loader.template wait<0>();
  return sums;
}

}  // namespace gemmsmith::device
