#pragma once

// The `quantize` kernel. A team of `Config::down` by `Config::across` threads holds a tile of the source in
// registers, agrees on the extremes of its blocks, and stores their scales and values. Maxima are exact, so the bits do
// not depend on how the work is divided.

#include "cuda/device/common/block_scale.cuh"
#include "cuda/device/common/ports.cuh"
#include "cuda/device/quantize/held_tile.cuh"

namespace gemmsmith::device {

template <class C>
concept QuantizeConfig = requires {
  has<typename C::Source, typename C::Values, typename C::Scales>(C::per_byte, C::phase, C::ragged);
  has(C::has_zero_points, C::has_global_scale);
  has(C::joins_rows, C::joins_columns, C::stores_down, C::threads, C::down, C::across, C::rows, C::runs);  // A team.
};

/// A thread's place in its team. Its number's lowest bits count across, the next ones down, and any others across.
template <class Config>
struct TeamMember {
  static constexpr u32 count = Config::down * Config::across;
  /// To store down the columns, a warp has 8 threads down, and so moves 64 bytes of each line either way.
  static constexpr u32 adjacent = Config::stores_down && Config::across > 4 ? 4 : Config::across;
  static constexpr u32 down_bits = (Config::down - 1) * adjacent;
  /// Threads whose numbers differ only in these bits have the same scales, and are peers.
  static constexpr u32 peer_bits =
      (Config::joins_rows ? down_bits : 0) | (Config::joins_columns ? (count - 1) & ~down_bits : 0);
  static constexpr u32 peers = (Config::joins_rows ? Config::down : 1) * (Config::joins_columns ? Config::across : 1);

  u32 number = threadIdx.x % count;
  u32 down = number / adjacent % Config::down;
  u32 across = number % adjacent + number / (adjacent * Config::down) * adjacent;
  /// Its place among its peers, and their place in the team.
  u32 rank = !Config::joins_rows ? across : !Config::joins_columns ? down : number;
  u32 circle = !Config::joins_rows ? down : !Config::joins_columns ? across : 0;
};

/// For each of a thread's scales, the greatest magnitude; or with zero points, the greatest above 0 and below it.
template <class Config>
struct Extremes {
  static constexpr int scales = !Config::joins_rows ? Config::rows : !Config::joins_columns ? quantize_run : 1;
  static constexpr int count = Config::has_zero_points ? 2 * scales : scales;

  static GEMMSMITH_DEVICE int scale_of(int row, int column) {
    return !Config::joins_rows ? row : !Config::joins_columns ? column : 0;
  }

  GEMMSMITH_DEVICE void add(const HeldTile<Config>& tile) {
    tile.for_each_run([&](int r, int j) {
#pragma unroll
      for (int i = 0; i < quantize_run; ++i) {
        const float x = tile.at(r, j, i);
        raise(scale_of(r, i), Config::has_zero_points ? x : fabsf(x));
        if constexpr (Config::has_zero_points) raise(scales + scale_of(r, i), -x);
      }
    });
  }

  /// Every thread of the block calls it, and gets the extremes of all its peers.
  GEMMSMITH_DEVICE void share() {
    constexpr u32 bits = TeamMember<Config>::peer_bits, warp_bits = bits / warp_size * warp_size;
#pragma unroll
    for (u32 bit = 1; bit < warp_size; bit *= 2) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if ((bits & bit) != 0) raise(i, __shfl_xor_sync(~0U, items[i], bit));
      }
    }
    if constexpr (warp_bits != 0) {
      __shared__ float posted[count][Config::threads];
#pragma unroll
      for (int i = 0; i < count; ++i) posted[i][threadIdx.x] = items[i];
      __syncthreads();
#pragma unroll
      for (u32 other = warp_size; other <= warp_bits; other += warp_size) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
          if ((other & ~warp_bits) == 0) raise(i, posted[i][threadIdx.x ^ other]);
        }
      }
      __syncthreads();
    }
  }

  GEMMSMITH_DEVICE void raise(int index, float x) { items[index] = maximum(items[index], x); }

  float items[count] = {};
};

template <class Config>
struct FittedScales {
  using Scale = BlockScale<typename Config::Values>;
  static constexpr int count = Extremes<Config>::scales;
  static constexpr bool is_mx = is_same<typename Config::Scales, float8_e8m0fnu>;

  GEMMSMITH_DEVICE FittedScales(const Extremes<Config>& extremes, const QuantizeParameters& parameters,
                                float global_scale) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (Config::has_zero_points) {
        constexpr float lowest = -Config::Values::largest - 1, steps = Config::Values::largest - lowest;
        const float below = extremes.items[count + i];
        scales[i] = Scale::fitting(extremes.items[i] + below, parameters.floor, parameters.power_of_two, steps);
        zero_points[i] = __float2int_rn(divide(below, scales[i].value()) + lowest);
      } else if constexpr (is_same<typename Config::Scales, float8_e4m3fn>) {
        scales[i] = Scale::under(global_scale, extremes.items[i]);
      } else {
        scales[i] = Scale::fitting(extremes.items[i], is_mx ? 0 : parameters.floor, parameters.power_of_two);
      }
    }
  }

  Scale scales[count];
  int zero_points[count] = {};
};

/// One thread's part in a team's share of a cell.
template <class Config>
class CellShare {
 public:
  using Parameters = QuantizeParameters;
  using Held = HeldTile<Config>;

  /// A team past the last `job` has nothing to load or store, but still takes part in `Extremes::share`.
  GEMMSMITH_DEVICE CellShare(const Parameters& parameters, u32 job, u32 ragged_end)
      : parameters_(parameters),
        ragged_end_(ragged_end),
        is_idle_(job >= parameters.cells * parameters.shares),
        share_(is_whole ? 0 : job / parameters.cells),
        cell_(is_whole ? job : job % parameters.cells) {
    const u32 line = cell_ / parameters.columns.cells;
    column_cell_ = cell_ % parameters.columns.cells;
    row_cell_ = line % parameters.rows.cells;
    matrix_ = line / parameters.rows.cells;
  }

  GEMMSMITH_DEVICE void run() const {
    Extremes<Config> extremes;
    if constexpr (is_whole) {
      const Place place = place_of(0);
      const Held tile = load(place);
      extremes.add(tile);
      extremes.share();
      const FittedScales<Config> fitted(extremes, parameters_, global_scale());
      store(place, tile, fitted);
      store(fitted);
    } else if constexpr (Config::phase == QuantizePhase::measure) {
      for (u32 i = 0; i < own_tiles(); ++i) extremes.add(load(place_of(share_ + i * parameters_.shares)));
      extremes.share();
#pragma unroll
      for (int i = 0; i < extremes.count; ++i) {
        if (!is_idle_ && member_.rank == 0) partials_of(share_)[i] = extremes.items[i];
      }
    } else {
      for (u32 share = member_.rank; !is_idle_ && share < parameters_.shares; share += member_.peers) {
#pragma unroll
        for (int i = 0; i < extremes.count; ++i) extremes.raise(i, partials_of(share)[i]);
      }
      extremes.share();
      const FittedScales<Config> fitted(extremes, parameters_, global_scale());
      // What was measured last is still in the L2 cache.
      for (u32 i = own_tiles(); i-- > 0;) {
        const Place place = place_of(share_ + i * parameters_.shares);
        store(place, load(place), fitted);
      }
      if (share_ == 0) store(fitted);
    }
  }

 private:
  static constexpr bool is_whole = Config::phase == QuantizePhase::both;

  struct Place {
    Reach down, across;
    /// Its number along the inner batch axes.
    u32 matrix;
  };

  static GEMMSMITH_DEVICE i64 offset_of(const Parameters::Batch& batch, u32 matrix, int role) {
    i64 offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < batch.axes; ++axis) {
      offset += matrix % batch.sizes[axis] * batch.bytes[axis][role];
      matrix /= batch.sizes[axis];
    }
    return offset;
  }

  GEMMSMITH_DEVICE i64 offset_of(const Place& place, int role) const {
    const i64 outer = offset_of(parameters_.outer, matrix_, role);
    return is_whole ? outer : outer + offset_of(parameters_.inner, place.matrix, role);
  }

  GEMMSMITH_DEVICE float global_scale() const {
    if constexpr (!Config::has_global_scale) return 1;
    constexpr int role = Parameters::global_scale;
    return *reinterpret_cast<const float*>(parameters_.tensors[role].data +
                                           offset_of(parameters_.outer, matrix_, role));
  }

  /// For the thread `within` a tile of `length`.
  GEMMSMITH_DEVICE Reach reach_of(const Parameters::Axis& axis, u32 cell, u32 tile, u32 length, u32 within) const {
    const u32 begin = cell * axis.cell_size + tile * length, first = begin + within;
    const u32 end = is_idle_ ? 0 : min(min(begin + length, (cell + 1) * axis.cell_size), axis.extent);
    const u32 live_end = Config::ragged && axis.is_ragged ? min(end, ragged_end_) : end;
    return {first, static_cast<int>(max(end, first) - first), static_cast<int>(max(live_end, first) - first)};
  }

  GEMMSMITH_DEVICE Place place_of(u32 tile) const {
    const Parameters::Axis &rows = parameters_.rows, &columns = parameters_.columns;
    const u32 line = is_whole ? 0 : tile / columns.tiles;
    return {reach_of(rows, row_cell_, is_whole ? 0 : line % rows.tiles, Config::down * Held::rows,
                     member_.down * Held::rows),
            reach_of(columns, column_cell_, is_whole ? 0 : tile % columns.tiles, Held::runs * Held::pitch,
                     member_.across * Held::run),
            is_whole ? 0 : line / rows.tiles};
  }

  GEMMSMITH_DEVICE u32 own_tiles() const {
    return is_idle_ ? 0 : divide_up(parameters_.tiles - share_, parameters_.shares);
  }

  GEMMSMITH_DEVICE float* partials_of(u32 share) const {
    const u64 job = u64{cell_} * parameters_.shares + share;
    return parameters_.partials + (job * (member_.count / member_.peers) + member_.circle) * Extremes<Config>::count;
  }

  GEMMSMITH_DEVICE Held load(const Place& place) const {
    return {parameters_.tensors[Parameters::source], offset_of(place, Parameters::source), place.down, place.across};
  }

  GEMMSMITH_DEVICE void store(const Place& place, const Held& tile, const FittedScales<Config>& fitted) const {
    const Parameters::Tensor& values = parameters_.tensors[Parameters::values];
    const Reach &down = place.down, &across = place.across;
    u8* start = values.data + offset_of(place, Parameters::values) +
                down.first / (Config::stores_down ? Config::per_byte : 1) * values.row_bytes +
                across.first / (Config::stores_down ? 1 : Config::per_byte) * values.column_bytes;
    if (Config::ragged && values.zero_unused && (down.live < down.all || across.live < across.all)) {
      Held::store(values, start, down.all, across.all, [](int, int, int) { return 0U; });
    }
    Held::store(values, start, down.live, across.live, [&](int r, int j, int i) {
      const int scale = Extremes<Config>::scale_of(r, i);
      return fitted.scales[scale].word_of(tile.at(r, j, i), fitted.zero_points[scale]);
    });
  }

  GEMMSMITH_DEVICE void store(const FittedScales<Config>& fitted) const {
    if (is_idle_ || member_.rank != 0) return;
    store_per_block<typename Config::Scales>(Parameters::scales,
                                             [&](int i) { return __float_as_uint(fitted.scales[i].value()); });
    if (Config::has_zero_points)
      store_per_block<int32>(Parameters::zero_points, [&](int i) { return fitted.zero_points[i]; });
  }

  template <class Element, class Word>
  GEMMSMITH_DEVICE void store_per_block(int role, const Word& word_at) const {
    const Parameters::Tensor& tensor = parameters_.tensors[role];
    const Place place = place_of(0);
    const Reach &down = place.down, &across = place.across;
    u8* to = tensor.data + offset_of(parameters_.outer, matrix_, role) +
             (Config::joins_rows ? row_cell_ : down.first) * tensor.row_bytes +
             (Config::joins_columns ? column_cell_ : across.first) * tensor.column_bytes;
#pragma unroll
    for (int i = 0; i < Extremes<Config>::scales; ++i) {
      const int r = Config::joins_rows ? 0 : i, c = Config::joins_columns ? 0 : i;
      const bool exists = (Config::joins_rows || r < down.all) && (Config::joins_columns || c < across.all);
      const bool is_live = !Config::ragged || (parameters_.rows.is_ragged ? r < down.live : c < across.live);
      if (!exists || (!is_live && !tensor.zero_unused)) continue;
      *reinterpret_cast<typename Element::Stored*>(to + r * tensor.row_bytes + c * tensor.column_bytes) =
          Element::from_word(is_live ? word_at(i) : 0);
    }
  }

  const Parameters& parameters_;
  TeamMember<Config> member_;
  u32 ragged_end_;
  bool is_idle_;
  u32 share_, cell_, column_cell_, row_cell_, matrix_;
};

template <class Config>
GEMMSMITH_DEVICE void quantize_kernel(const QuantizeParameters& parameters) {
  static_assert(QuantizeConfig<Config>);
  constexpr u32 team = TeamMember<Config>::count, teams = Config::threads / team;
  await_previous_kernel();
  u32 ragged_end = ~0U;
  if (Config::ragged && (!parameters.end_is_wide || parameters.end[1] == 0)) ragged_end = parameters.end[0];
#pragma unroll 1
  for (u32 first = blockIdx.x * teams; first < parameters.cells * parameters.shares; first += gridDim.x * teams) {
    CellShare<Config>(parameters, first + threadIdx.x / team, ragged_end).run();
  }
}

}  // namespace gemmsmith::device
