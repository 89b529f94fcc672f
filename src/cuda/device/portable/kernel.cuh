#pragma once

// The `portable` kernel, for every GPU from sm_80 on: `cp.async`, `ldmatrix` and `mma.sync`. A block takes one tile.
// Its sums meet in shared memory, where the stages were, and the epilogue runs as in `map`.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/common/join.cuh"
#include "cuda/device/common/runs.cuh"
#include "cuda/device/portable/multiply.cuh"

namespace gemmsmith::device {

template <class C>
concept PortableConfig = StagesConfig<C> && OperandsConfig<C> && RunsConfig<C> && requires {
  has(&C::mma, C::warps_down, C::warps_across, C::lanes);
  has(C::sparse_b, C::scales_columns, C::is_tf32x3, C::groups_per_packet);
  has(C::scale_words);  // Of a row in a stage, if the tensor cores apply scales. It then has a `kind` too.
  has(C::a_has_whole_packets, C::b_has_whole_packets);  // Whether all of the operand's lines end on 16 bytes.
  has(C::b_values, C::positions, C::scales);            // Where these start in a stage, after A's values.
};

template <class Config>
struct TileSums {
  using Sum = typename Config::Sum;
  template <int count>
  struct alignas(4 * count) Adjacent {
    Sum at[count];
  };

  /// The swizzle spreads over the banks both the rows that a warp writes and the runs that it reads.
  static GEMMSMITH_SHARED u32 offset(u32 row, u32 column) {
    return 4 * (row * Config::tile_columns + (column ^ row % 4 * 8 ^ column / 32 % 2 * 4));
  }

  static GEMMSMITH_DEVICE void write(const WarpSums<Config, Sum>& sums) {
    const auto offset_of = [](u32 left, u32 right) {
      return Config::sparse_b ? offset(right, left) : offset(left, right);
    };
    u32 own = offset_of(sums.left_index(0, 0), sums.right_index(0, 0));
    // Keeps the compiler from working the addresses out, and holding them, before the product.
    asm volatile("" : "+r"(own));
#pragma unroll
    for (int index = 0; index < sums.lefts * sums.rights * 4; index += 2) {
      const int i = index / 4 / sums.rights, j = index / 4 % sums.rights, n = index % 4;
      const auto place = [&](u32 next) {
        return StagedLayout::offset_of_sum(own, offset_of(16 * i + 4 * n, 8 * j + next));
      };
      if constexpr (Config::sparse_b) {
        shared_at<Sum>(place(0)) = sums.at[i][j][n];
        shared_at<Sum>(place(1)) = sums.at[i][j][n + 1];
      } else {
        shared_at<Adjacent<2>>(place(0)) = {sums.at[i][j][n], sums.at[i][j][n + 1]};
      }
    }
  }

  /// One lane of the `position`-th base column of the run that starts at `first`.
  static GEMMSMITH_DEVICE float read(u32 row, u32 first, int position, int lane) {
    const u32 further = product_column<Config>(position, lane);
    const auto sums = shared_at<Adjacent<4>>(offset(row, first * Config::interleave + further / 4 * 4));
    return bits_as_float(sums.at[further % 4]);
  }
};

/// The whole block as a team: see `join_in_memory`.
template <class Config>
struct BlockTeam {
  using Sums = WarpSums<Config, typename Config::Sum>;
  static constexpr u32 threads = portable_threads<Config>, index = 0;
  static constexpr int count = Sums::lefts * Sums::rights * 4;
  Sums& sums;
  u32 thread = threadIdx.x;

  template <class Test>
  GEMMSMITH_DEVICE bool agree(const Test& test) const {
    __syncthreads();
    return __syncthreads_or(thread == 0 && test()) != 0;
  }

  template <class Visit>
  GEMMSMITH_DEVICE void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < count / 4; ++i) visit(4 * i, sums.at[i / Sums::rights][i % Sums::rights]);
  }
};

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void portable_kernel(const Parameters& parameters) {
  static_assert(PortableConfig<Config>);
  await_previous_kernel();
  Tile tile;
  for (u32 index = own_block(parameters.geometry); TileFinder<Config>().find(parameters.geometry, index, {}, tile);
       index += block_count(parameters.geometry)) {
    tile.row_end = min(tile.row_end, tile.row + Config::tile_rows);
    auto sums = multiply_tile<Config, Epilogue>(parameters, tile);
    if constexpr (Config::splits_k) {
      const bool is_split = tile.joined != Tile::whole;
      if (is_split && !join_in_memory<typename Config::Sum>(parameters.geometry.splits, tile, BlockTeam<Config>{sums}))
        continue;
    }
    TileSums<Config>::write(sums);
    __syncthreads();
    map_tile<Config, Epilogue, portable_threads<Config>>(
        parameters, tile, [](auto... place) { return TileSums<Config>::read(place...); });
    __syncthreads();
  }
  if constexpr (Config::ragged == Ragged::rows)
    zero_unused_rows<typename Epilogue::Outputs>(parameters, threadIdx.x / warp_size,
                                                 portable_threads<Config> / warp_size);
  fold_in_last_block<portable_threads<Config>>(parameters, threadIdx.x, typename Epilogue::Folds());
}

}  // namespace gemmsmith::device
