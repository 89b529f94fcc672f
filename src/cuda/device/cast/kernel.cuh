#pragma once

// The `cast` kernel. A block takes a tile, of which each thread holds a square of 8 by 8. Each thread also finds the
// scale of one line. The results pass through shared memory, so that whole cache lines are stored in both ways.

#include "cuda/device/cast/parameters.hpp"
#include "cuda/device/common/block_scale.cuh"
#include "cuda/device/common/ports.cuh"

namespace gemmsmith::device {

template <class C>
concept CastConfig = requires {
  has<typename C::Source, typename C::Values>(C::scaling, C::ways, C::in_vectors, C::has_fingerprints, C::rounds);
};

constexpr int cast_side = 8, cast_squares = cast_tile / cast_side;

/// One thread's elements.
template <class Config>
class CastSquare {
  using Source = typename Config::Source;
  using Stored = typename Source::Stored;
  static constexpr bool in_pairs = sizeof(Stored) == 2;
  static constexpr int words = in_pairs ? cast_side / 2 : cast_side;

 public:
  GEMMSMITH_DEVICE CastSquare(const CastParameters& parameters, const CastTile& tile) {
    const CastParameters::Tensor& source = parameters.tensors[CastRole::source];
    const u32 column = tile.across * cast_tile + place(1) * cast_side;
    u32 rows[cast_side];
#pragma unroll
    for (int r = 0; r < cast_side; ++r) rows[r] = tile.source_row(parameters, place(0) * cast_side + r);
#pragma unroll
    for (int r = 0; r < cast_side; ++r) {
      const auto exists = [&](int i) { return rows[r] != CastTile::none && column + i < parameters.columns; };
      if constexpr (Config::in_vectors) {
#pragma unroll
        for (int i = 0; i < words; i += 4) {
          const uint4 loaded = exists(0) ? source.at<uint4>(tile.matrix, rows[r], column)[i / 4] : uint4{};
          words_[r][i] = loaded.x, words_[r][i + 1] = loaded.y, words_[r][i + 2] = loaded.z,
          words_[r][i + 3] = loaded.w;
        }
      } else {
#pragma unroll
        for (int i = 0; i < cast_side; ++i) {
          const u32 stored = exists(i) ? *source.at<Stored>(tile.matrix, rows[r], column + i) : 0;
          u32& word = words_[r][in_pairs ? i / 2 : i];
          word = in_pairs && i % 2 == 1 ? word | stored << 16 : stored;
        }
      }
    }
#pragma unroll
    for (int i = 0; Config::rounds && i < cast_side * words; ++i)
      words_[i / words][i % words] = bfloat16::pack(0, words_[i / words][i % words]);
  }

  /// Its number among the squares, down for way 0 and across for way 1.
  static GEMMSMITH_DEVICE u32 place(int way) {
    return way == 0 ? threadIdx.x / cast_squares : threadIdx.x % cast_squares;
  }

  GEMMSMITH_DEVICE float at(int way, int line, int i) const {
    const int r = way == 0 ? line : i, c = way == 0 ? i : line;
    if constexpr (in_pairs) {
      return __uint_as_float(c % 2 == 0 ? Source::low_word(words_[r][c / 2]) : Source::high_word(words_[r][c / 2]));
    } else {
      return __uint_as_float(words_[r][c]);
    }
  }

  /// The greatest magnitude in one of its lines. Pairs are compared whole, and both lines of a pair share that work.
  GEMMSMITH_DEVICE float maximum_of(int way, int line) const {
    if constexpr (in_pairs) {
      u32 pair = 0;
#pragma unroll
      for (int i = 0; i < (way == 0 ? words : cast_side); ++i)
        pair = greater_pair(pair, way == 0 ? words_[line][i] : words_[i][line / 2]);
      const float low = __uint_as_float(Source::low_word(pair)), high = __uint_as_float(Source::high_word(pair));
      return way == 0 ? maximum(low, high) : line % 2 == 0 ? low : high;
    } else {
      float greatest = 0;
#pragma unroll
      for (int i = 0; i < cast_side; ++i) greatest = maximum(greatest, fabsf(at(way, line, i)));
      return greatest;
    }
  }

  /// The hash NH, of UMAC: a sum of the products of two words, each plus a key of its own.
  GEMMSMITH_DEVICE u64 hash() const {
    u64 sum = 0;
#pragma unroll
    for (int i = 0; i < cast_side * words; i += 2) {
      const u64 keys = stirred(i + 1);
      const u32* pair = words_[i / words] + i % words;
      sum += u64{pair[0] + static_cast<u32>(keys)} * (pair[1] + static_cast<u32>(keys >> 32));
    }
    return sum;
  }

 private:
  /// Of each half of `greatest` and the magnitude of that of `pair`.
  static GEMMSMITH_DEVICE u32 greater_pair(u32 greatest, u32 pair) {
    if constexpr (is_same<Source, bfloat16>) {
      asm("{.reg .b32 x; abs.bf16x2 x, %1; max.NaN.bf16x2 %0, %0, x;}" : "+r"(greatest) : "r"(pair));
    } else {
      asm("{.reg .b32 x; abs.f16x2 x, %1; max.NaN.f16x2 %0, %0, x;}" : "+r"(greatest) : "r"(pair));
    }
    return greatest;
  }

  u32 words_[cast_side][words];
};

struct CastShared {
  union {
    /// The greatest magnitude of each line within each square. The gap spreads a warp's stores over the banks.
    float maxima[2][cast_squares][cast_tile + 4];
    /// A line's runs of 8 are permuted by its square's place, for the same reason.
    uint2 staged[2][cast_tile][cast_squares];
  };
  float inverses[2][cast_tile];
  u64 by_warp[cast_threads / warp_size];
};

template <class Config>
class TileCaster {
  using Square = CastSquare<Config>;
  using Scale = BlockScale<typename Config::Values>;

 public:
  GEMMSMITH_DEVICE TileCaster(const CastParameters& parameters, const CastTile& tile, CastShared& shared)
      : parameters_(parameters), tile_(tile), shared_(shared), square_(parameters, tile) {}

  GEMMSMITH_DEVICE void run(u32 index) const {
    if constexpr (Config::scaling == CastScaling::measure) return measure();
    const u32* given = Config::scaling == CastScaling::given ? own_maximum() : nullptr;
    float greatest = given != nullptr ? __uint_as_float(*given) : 0;
    if constexpr (Config::has_fingerprints) {
      if (is_unchanged(index, greatest)) return;
    }
    if constexpr (Config::scaling == CastScaling::of_lines) greatest = line_maximum();
    if constexpr (Config::scaling == CastScaling::of_tiles) greatest = tile_maximum();
    const Scale scale = Scale::fitting(greatest, parameters_.floor, parameters_.power_of_two);
    if (has_way(own_way())) tile_.store_scale(parameters_, Config::scaling, own_way(), own_line(), scale.value());
    shared_.inverses[own_way()][own_line()] = __uint_as_float(scale.word_of(1));
    __syncthreads();
    for_each_way([&](int way) { stage(way); });
    __syncthreads();
    for_each_way([&](int way) { store(way); });
  }

 private:
  static GEMMSMITH_DEVICE bool has_way(int way) { return (Config::ways >> way & 1) != 0; }
  static GEMMSMITH_DEVICE int own_way() { return threadIdx.x / cast_tile; }
  static GEMMSMITH_DEVICE u32 own_line() { return threadIdx.x % cast_tile; }

  GEMMSMITH_DEVICE u32* own_maximum() const {
    return has_way(own_way()) ? tile_.maximum(parameters_, own_way(), own_line()) : nullptr;
  }

  /// A maximum is the same in any order. Where all lines share one, only a warp's greatest goes there.
  GEMMSMITH_DEVICE void measure() const {
    u32* place = own_maximum();
    const u32 own = __float_as_uint(line_maximum());
    const bool is_shared = parameters_.tensors[CastRole::maxima + own_way()].bytes[1] == 0;
    const u32 holders = __ballot_sync(~0U, own == __reduce_max_sync(~0U, own) && place != nullptr);
    if (is_shared ? threadIdx.x % warp_size + 1 == __ffs(holders) : place != nullptr) atomicMax(place, own);
  }

  template <class Visit>
  static GEMMSMITH_DEVICE void for_each_way(const Visit& visit) {
#pragma unroll
    for (int way = 0; way < 2; ++way) {
      if (has_way(way)) visit(way);
    }
  }

  /// Every thread gets the combination of all threads' values.
  template <class Combine>
  GEMMSMITH_DEVICE u64 of_block(u64 value, const Combine& combine) const {
#pragma unroll
    for (int distance = warp_size / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    if (threadIdx.x % warp_size == 0) shared_.by_warp[threadIdx.x / warp_size] = value;
    __syncthreads();
    value = shared_.by_warp[0];
#pragma unroll
    for (int warp = 1; warp < cast_threads / warp_size; ++warp) value = combine(value, shared_.by_warp[warp]);
    __syncthreads();
    return value;
  }

  /// Otherwise it notes the tile's new fingerprint.
  GEMMSMITH_DEVICE bool is_unchanged(u32 index, float given) const {
    u64* noted = parameters_.tensors[CastRole::fingerprints].at<u64>(index);
    const u64 before = *noted;
    const u64 own = stirred(square_.hash() + stirred(u64{threadIdx.x} << 32 | __float_as_uint(given)));
    const u64 now = of_block(own, [](u64 first, u64 second) { return first + second; }) | 1;
    if (threadIdx.x == 0 && now != before) *noted = now;
    return now == before;
  }

  GEMMSMITH_DEVICE float line_maximum() const {
    for_each_way([&](int way) {
      auto* to =
          reinterpret_cast<float4*>(shared_.maxima[way][Square::place(1 - way)] + Square::place(way) * cast_side);
#pragma unroll
      for (int i = 0; i < cast_side; i += 4) {
        to[i / 4] = {square_.maximum_of(way, i), square_.maximum_of(way, i + 1), square_.maximum_of(way, i + 2),
                     square_.maximum_of(way, i + 3)};
      }
    });
    __syncthreads();
    float greatest = 0;
#pragma unroll
    for (int i = 0; i < cast_squares; ++i) {
      if (has_way(own_way())) greatest = maximum(greatest, shared_.maxima[own_way()][i][own_line()]);
    }
    return greatest;
  }

  /// The bits of a magnitude rise with it, and NaN's are the greatest.
  GEMMSMITH_DEVICE float tile_maximum() const {
    float greatest = 0;
#pragma unroll
    for (int line = 0; line < cast_side; ++line) greatest = maximum(greatest, square_.maximum_of(0, line));
    return __uint_as_float(
        of_block(__float_as_uint(greatest), [](u32 first, u32 second) { return max(first, second); }));
  }

  GEMMSMITH_DEVICE void stage(int way) const {
    const u32 first = Square::place(way) * cast_side;
#pragma unroll
    for (int line = 0; line < cast_side; ++line) {
      const float inverse = shared_.inverses[way][first + line];
      const auto word = [&](int i) { return __float_as_uint(square_.at(way, line, i) * inverse); };
      const auto pair = [&](int i) -> u32 { return Config::Values::pack(word(i), word(i + 1)); };
      shared_.staged[way][first + line][Square::place(0) ^ Square::place(1)] = {pair(0) | pair(2) << 16,
                                                                                pair(4) | pair(6) << 16};
    }
  }

  GEMMSMITH_DEVICE void store(int way) const {
    constexpr u32 per_line = cast_tile / sizeof(uint4);
    const CastParameters::Tensor& values = parameters_.tensors[CastRole::values + way];
#pragma unroll
    for (u32 first = 0; first < cast_tile; first += cast_threads / per_line) {
      const u32 line = first + threadIdx.x / per_line, packet = threadIdx.x % per_line, square = line / cast_side;
      const uint4 held = reinterpret_cast<const uint4*>(shared_.staged[way][line])[packet ^ square / 2];
      const u32 stored = tile_.stored_line(parameters_, way, line);
      if (stored == CastTile::none) continue;
      values.at<uint4>(tile_.matrix, stored)[tile_.along(way) * per_line + packet] =
          square % 2 == 0 ? held : uint4{held.z, held.w, held.x, held.y};
    }
  }

  const CastParameters& parameters_;
  const CastTile& tile_;
  CastShared& shared_;
  Square square_;
};

template <class Config>
GEMMSMITH_DEVICE void cast_kernel(const CastParameters& parameters) {
  static_assert(CastConfig<Config>);
  __shared__ __align__(16) CastShared shared;
  await_previous_kernel();
  // The tiles that were measured last are still in the L2 cache.
  constexpr bool goes_back = Config::scaling == CastScaling::given;
#pragma unroll 1
  for (u32 index = goes_back ? parameters.tiles - 1 - blockIdx.x : blockIdx.x; index < parameters.tiles;
       index += goes_back ? 0 - gridDim.x : gridDim.x) {
    const CastTile tile(parameters, index);
    if (!tile.is_idle) TileCaster<Config>(parameters, tile, shared).run(index);
    __syncthreads();
  }
}

}  // namespace gemmsmith::device
