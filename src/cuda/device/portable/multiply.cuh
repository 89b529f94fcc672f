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

/// Looks through this thread's share of the float32 operands in a stage.
template <class Config>
GEMMSMITH_DEVICE bool share_has_tiny(u32 stage) {
  constexpr u32 packets = (Config::tile_rows + Config::tile_columns) * Config::stage_depth / 4;
  static_assert(Config::b_values == 4 * Config::tile_rows * Config::stage_depth);
  u32 least = ~0U, thread;
  // Keeps the compiler from holding an address throughout the product.
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
#pragma unroll
  for (u32 first = 0; first < packets; first += portable_threads<Config>) {
    const u32 own = first + thread;
    const auto [x, y, z, w] =
        shared_at<uint4>(stage + 16 * (packets % portable_threads<Config> == 0 ? own : min(own, packets - 1)));
    least = min(min(least, size_key(x)), min(min(size_key(y), size_key(z)), size_key(w)));
  }
  return is_tiny(least);
}

/// Finds again, by plain multiply-adds, the float32 sums whose row or column has a tiny number. The others keep their
/// bits, so that no row depends on another. The first round only finds which they are.
template <class Config, class Loader, class Sums>
GEMMSMITH_DEVICE void redo_tiny(Loader& loader, Sums& sums) {
  constexpr int rows = 2 * Sums::lefts, columns = 2 * Sums::rights;
  const auto of = [](auto& all, int i) -> float& {
    const int row = i / columns, column = i % columns;
    return all.at[row / 2][column / 2][row % 2 * 2 + column % 2];
  };
  u32 tiny = 0;  // A bit for each row, and then for each column.
  const auto is_redone = [&](int i) { return (tiny & (1U << i / columns | 1U << rows + i % columns)) != 0; };
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
#pragma unroll
    for (int i = 0; i < rows * columns; ++i) of(sums, i) = is_redone(i) ? 0 : of(sums, i);
#pragma unroll 1
    for (u32 step = loader.steps().begin; step < loader.steps().end; ++step) {
      loader.load(step, 0);
      loader.template wait<0>();
      Sums partials;
      Sums& target = Config::promotes ? partials : sums;
#pragma unroll 1
      for (u32 k = 0; k < Config::stage_depth; ++k) {
        float values[rows + columns];
#pragma unroll
        for (int i = 0, j = -rows; i < rows + columns; ++i, ++j) {
          values[i] = shared_at<float>(
              i < rows ? Left<Config>::values + Left<Config>::offset(Sums::left_index(i / 2, i % 2 * 2), k)
                       : Right<Config>::values + Right<Config>::offset(Sums::right_index(j / 2, j % 2), k));
          tiny |= u32{is_tiny(size_key(__float_as_uint(values[i])))} << i;
        }
#pragma unroll
        for (int i = 0; i < rows * columns; ++i) {
          if (is_redone(i)) of(target, i) = fmaf(values[i / columns], values[rows + i % columns], of(target, i));
        }
      }
      if constexpr (Config::promotes) {
        StepScales<Config> scales;
        scales.read(0);
        scales.promote(partials, sums);
      }
      __syncthreads();
    }
  }
}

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
  bool has_tiny = false;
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
    if constexpr (Config::is_tf32x3) has_tiny |= share_has_tiny<Config>(stage);
    scales.read(stage);
    free_stage = stage;
    stage = stage == ahead * Config::stage_bytes ? 0 : stage + Config::stage_bytes;
  }
  multiply(operands[1], true);
  loader.template wait<0>();
  if constexpr (Config::is_tf32x3) {
    if (__builtin_expect(__syncthreads_or(has_tiny), 0)) redo_tiny<Config>(loader, sums);
  }
  return sums;
}

}  // namespace gemmsmith::device
