#pragma once

// The `thin` kernel, for products that are a read of their weights. A small block takes `thin_rows` rows by
// `thin_columns` columns. Its warps share K, their sums meet in shared memory, and the epilogue runs as in `map`.
// Several blocks share an SM, with those of the next kernel too.

#include "cuda/device/common/folds.cuh"
#include "cuda/device/common/runs.cuh"
#include "cuda/device/thin/multiply.cuh"

namespace gemmsmith::device {

template <class C>
concept ThinConfig = AxesConfig<C> && OperandsConfig<C> && RunsConfig<C> && requires {
  has(&C::mma, C::warps, C::lanes, C::groups_per_packet, C::a_has_two_terms);
  has(C::sides_per_scale);  // How many of a line's two sides are promoted together.
};

struct ThinShares {
  Span rows;

  GEMMSMITH_DEVICE u32 lines() const { return divide_up(rows.size(), thin_rows); }
};

/// False if there are not that many tiles. Whole warps ask. See `LineFinder` for `early`.
template <class Config, bool early>
GEMMSMITH_DEVICE bool find_thin_tile(const Geometry& geometry, u32 index, Tile& tile) {
  if constexpr (Config::ragged == Ragged::rows) {
    const u32 line = geometry.order.bands.per_band.divide(index);
    typename LineFinder<ThinShares, early>::Found found;
    if (!LineFinder<ThinShares, early>().find(geometry, line, found)) return false;
    tile = {found.rows.begin + (line - found.first_line) * thin_rows, index, {found.group}, found.rows.end};
  } else {
    tile = geometry.order.at<Config::batch_rank>(index);
    if (Config::picks && !pick_matrix<early>(geometry, tile)) return false;
    tile.row *= thin_rows;
    tile.row_end = geometry.rows;
  }
  tile.column *= Config::tile_width;
  tile.row_end = min(tile.row_end, tile.row + thin_rows);
  return true;
}

/// While the previous kernel still runs, brings the start of this block's weights into the L2 cache.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void prefetch_weights(const Parameters& parameters) {
  const Geometry& geometry = parameters.geometry;
  Tile tile;
  if (own_block(geometry) >= geometry.early_blocks ||
      !find_thin_tile<Config, true>(geometry, own_block(geometry), tile))
    return;
  Epilogue::Weights::for_each([&]<class Port>() {
    for_each_octet<Config, Port>(geometry, tile, [&](int, u32 row) {
      const auto* start = reinterpret_cast<const u8*>(GlobalMatrix<Port>(parameters, tile).start_of(row));
#pragma unroll 1
      for (u32 byte = threadIdx.x / warp_size * line_bytes + threadIdx.x % 4 * 32; byte < geometry.early_bytes;
           byte += Config::warps * line_bytes)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + byte));
    });
  });
}

template <class Sum, int warps>
struct WarpSums {
  /// The padding spreads a warp's rows over the banks.
  Sum of[warps][thin_rows][thin_columns + 4];

  /// Products that share a launch share this memory.
  static GEMMSMITH_DEVICE WarpSums& of_block() {
    __shared__ WarpSums shared;
    return shared;
  }

  /// The sum over the warps, in their order.
  GEMMSMITH_DEVICE float total(u32 row, u32 column) const {
    Sum sum = of[0][row][column];
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) sum += of[warp][row][column];
    return bits_as_float(sum);
  }
};

template <class Config>
using ThinSums = WarpSums<typename Config::Sum, Config::warps>;

template <class Config, class Epilogue, int halves>
GEMMSMITH_DEVICE void multiply_thin_tile(const Parameters& parameters, const Tile& tile, ThinSums<Config>& shared) {
  ThinMultiplier<Config, Epilogue, halves>(parameters, tile)
      .multiply()
      .for_each([&](auto sum, int half, int octet, u32 row) {
        shared.of[threadIdx.x / warp_size][8 * half + row][8 * octet + own_quad()] = sum;
      });
}

template <class Config, class Epilogue>
GEMMSMITH_DEVICE void thin_kernel(const Parameters& parameters) {
  static_assert(ThinConfig<Config>);
  ThinSums<Config>& shared = ThinSums<Config>::of_block();
  const Geometry& geometry = parameters.geometry;
  prefetch_weights<Config, Epilogue>(parameters);
  await_previous_kernel();
  if constexpr (Config::ragged == Ragged::rows) touch_offsets(geometry);
  Tile tile;
  for (u32 index = own_block(geometry);
       index < geometry.order.count && find_thin_tile<Config, false>(geometry, index, tile);
       index += block_count(geometry)) {
    if (index != own_block(geometry)) __syncthreads();
    tile.row_end - tile.row <= 8 ? multiply_thin_tile<Config, Epilogue, 1>(parameters, tile, shared)
                                 : multiply_thin_tile<Config, Epilogue, 2>(parameters, tile, shared);
    __syncthreads();
    if constexpr (Config::ragged != Ragged::rows && !Config::picks) {
      // A dense tile is quickly found again, and holding it through the product would spill.
      asm volatile("" : "+r"(index));
      find_thin_tile<Config, false>(geometry, index, tile);
    }
    map_tile<Config, Epilogue, Config::warps * warp_size>(
        parameters, tile, [&](u32 row, u32 first, int position, int lane) {
          return shared.total(row, product_column<Config>(first + position, lane));
        });
  }
  if constexpr (Config::ragged == Ragged::rows)
    zero_unused_rows<typename Epilogue::Outputs>(parameters, threadIdx.x / warp_size, Config::warps);
  fold_in_last_block<Config::warps * warp_size>(parameters, threadIdx.x, typename Epilogue::Folds());
}

}  // namespace gemmsmith::device
