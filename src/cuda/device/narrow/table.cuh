#pragma once

// A stage's *table*: B's scales and zero points, in the form in which the threads that multiply use them. A loading
// warp makes it from tensors of any type and strides, so that each scale is converted once.
//
// The table has a row for each group of `granule` elements. As a rule those run along k, and a row has an entry for
// each thread's two columns. If scales change with every k (`scales_each_k`), as in a transposed weight, groups run
// along the columns, and a row has an entry for each two k. What a row counts is its *places*.

#include "cuda/device/common/decoders.cuh"
#include "cuda/device/narrow/stage.cuh"

namespace gemmsmith::device {

template <class Config>
struct ScaleTable {
  using Stage = NarrowStage<Config>;
  using Decoder = PairDecoder<typename Config::Weight, typename Config::Activation>;
  static constexpr u32 places = Config::scales_each_k ? Config::stage_depth : Stage::panel_columns;
  static constexpr u32 rows = (Config::scales_each_k ? Stage::panel_columns : Config::stage_depth) / Config::granule;
  /// Whether an entry is for neighbouring places, and not for two that are 8 apart.
  static constexpr bool pairs_neighbours = Config::scales_each_k || !Config::b_k_major;
  static constexpr int words = entry_words(Config::scaling, Config::has_zero_points);

  /// Scales have the first words, and zero points the last.
  struct alignas(words > 0 ? 4 * words : 4) Entry {
    u32 at[words > 0 ? words : 1];
  };

  /// The part of the decoder's gain that is made up for in the sums, since the greatest scale leaves no room for it.
  static constexpr float gain_of_sums = Config::scaling != Scaling::factor || Decoder::gain == 1 ? 1
                                        : is_same<typename Config::Activation, float16>          ? 0x1p7F
                                                                                                 : 0x1p8F;

  static GEMMSMITH_DEVICE u32 offset(u32 panel, u32 row, u32 entry) {
    return Stage::table + ((panel * rows + row) * (places / 2) + entry) * sizeof(Entry);
  }
  static GEMMSMITH_DEVICE u32 entry_of(u32 place) { return pairs_neighbours ? place / 2 : place / 16 * 8 + place % 8; }

  static GEMMSMITH_DEVICE Entry make(const float (&scales)[2], const float (&zero_points)[2]) {
    using Pair = Pairs<typename Config::Activation>;
    const auto both = [&](const auto& function) { return Pair::of(function(scales[0]), function(scales[1])); };
    Entry entry{};
    if constexpr (Config::scaling == Scaling::factor) {
      entry.at[0] = both([](float scale) { return scale * (Decoder::gain / gain_of_sums); });
    } else if constexpr (Config::scaling == Scaling::two_factors) {
      entry.at[0] = both([](float scale) { return fminf(scale, 2) * Decoder::gain; });
      entry.at[1] = both([](float scale) { return scale <= 2 ? 1 : scale / 2; });
    } else if constexpr (Config::scaling == Scaling::two_terms) {
      // The first is cut off and not rounded, so that it cannot overflow.
      const auto first = [](float scale) {
        return __uint_as_float(__float_as_uint(scale) & (Pair::is_half ? 0xFFFFE000 : 0xFFFF0000));
      };
      entry.at[0] = both(first);
      entry.at[1] = both([&](float scale) { return isinf(scale) ? scale : scale - first(scale); });
    } else if constexpr (Config::scaling == Scaling::promoted) {
      entry.at[0] = __float_as_uint(scales[0]);
      entry.at[1] = __float_as_uint(scales[1]);
    }
    if constexpr (Config::has_zero_points)
      entry.at[words - 1] = Pair::of(zero_points[0] + Decoder::bias, zero_points[1] + Decoder::bias);
    return entry;
  }
};

/// One warp fills a stage's table. A thread takes a *job* at a time: two runs of 4 places in one row, for 4 entries.
/// What lies outside B gets a scale of 0.
template <class Config, class Epilogue>
class TableLoader {
  using Table = ScaleTable<Config>;
  using Scales =
      Either<(Epilogue::Microscales::words > 0), typename Epilogue::Microscales, typename Epilogue::ColumnScales>;
  static constexpr u32 per_row = Table::places / 8;
  static constexpr u32 per_panel = Table::rows * per_row;
  static constexpr u32 rounds = divide_up(per_panel, warp_size);
  /// The rounds whose loads are in flight together.
  static constexpr u32 held = rounds < Config::table_rounds ? rounds : Config::table_rounds;

 public:
  GEMMSMITH_DEVICE TableLoader(const Parameters& parameters, const Tile& tile) : parameters_(parameters), tile_(tile) {}

  template <int panel = 0>
  GEMMSMITH_DEVICE void fill(u32 k, u32 stage) const {
    if constexpr (Table::words > 0 && panel < Config::panels) {
#pragma unroll 1
      for (u32 first = thread_in_warp(); first < per_panel; first += held * warp_size) {
        Loaded<Scales, Config::scales_in_runs> scales[held];
        Loaded<typename Epilogue::ZeroPoints, Config::zero_points_in_runs> zero_points[held];
#pragma unroll
        for (u32 i = 0; i < held; ++i) {
          scales[i].template load<panel>(*this, job(first + i * warp_size), k);
          zero_points[i].template load<panel>(*this, job(first + i * warp_size), k);
        }
#pragma unroll
        for (u32 i = 0; i < held; ++i) {
          const Job own = job(first + i * warp_size);
          struct alignas(16) {
            typename Table::Entry of[4];
          } entries;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const int low = Table::pairs_neighbours ? 2 * j : j, high = low + (Table::pairs_neighbours ? 1 : 4);
            entries.of[j] =
                Table::make({scales[i].at(low), scales[i].at(high)}, {zero_points[i].at(low), zero_points[i].at(high)});
          }
          shared_at<decltype(entries)>(stage + Table::offset(panel, own.row, 4 * own.index)) = entries;
        }
      }
      fill<panel + 1>(k, stage);
    }
  }

  /// Brings what `fill` would read into the L2 cache.
  GEMMSMITH_DEVICE void prefetch(u32 k) const {
    const auto touch = [&]<class Port>() {
#pragma unroll 1
      for (u32 i = thread_in_warp(); i < per_panel; i += warp_size) {
        if (const auto* from = find<Port>(job(i), k, 0)) asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
      }
    };
    Scales::for_each(touch);
    Epilogue::ZeroPoints::for_each(touch);
  }

 private:
  struct Job {
    u32 row, index;
  };

  /// Neighbouring threads take what is likely to lie side by side.
  static GEMMSMITH_DEVICE Job job(u32 number) {
    return Config::scales_in_runs ? Job{number / per_row, number % per_row}
                                  : Job{number % Table::rows, number / Table::rows};
  }

  /// The `i`-th of a job's 8 elements, or null if it lies outside.
  template <class Port>
  GEMMSMITH_DEVICE const typename Port::Element::Stored* find(Job job, u32 k, int i) const {
    const u32 place =
        Table::pairs_neighbours ? 8 * job.index + i : job.index / 2 * 16 + job.index % 2 * 4 + i / 4 * 8 + i % 4;
    const u32 column = tile_.column * Config::interleave + (Config::scales_each_k ? job.row * Config::granule : place);
    k += Config::scales_each_k ? place : job.row * Config::granule;
    const Geometry& geometry = parameters_.geometry;
    const bool exists = column < geometry.width * Config::interleave && k < geometry.depth;
    return exists ? GlobalMatrix<Port>(parameters_, tile_).at(column, k) : nullptr;
  }

  /// A job's elements of one tensor, as they are stored. If they lie `in_runs`, each run is one load.
  template <class Ports, bool in_runs>
  struct Loaded {
    template <int panel>
    GEMMSMITH_DEVICE void load(const TableLoader& /*loader*/, Job /*job*/, u32 /*k*/) {}
    GEMMSMITH_DEVICE float at(int /*i*/) const { return 0; }
  };
  template <class First, class... Others, bool in_runs>
  struct Loaded<PortList<First, Others...>, in_runs> {
    using Element = typename First::Element;
    static constexpr int bytes = sizeof(typename Element::Stored), length = in_runs ? 4 : 1;
    struct alignas(length* bytes) Packet {
      Either<in_runs, u32, typename Element::Stored> words[in_runs ? bytes : 1];
    };
    Packet packets[8 / length] = {};

    template <int panel>
    GEMMSMITH_DEVICE void load(const TableLoader& loader, Job job, u32 k) {
      PortList<First, Others...>::for_each([&]<class Port>() {
#pragma unroll
        for (int i = 0; Port::word == panel && i < 8; i += length) {
          if (const auto* from = loader.template find<Port>(job, k, i))
            packets[i / length] = *reinterpret_cast<const Packet*>(from);
        }
      });
    }
    GEMMSMITH_DEVICE float at(int i) const {
      const int byte = i % length * bytes;
      auto stored = packets[i / length].words[byte / 4];
      if constexpr (in_runs) stored >>= byte % 4 * 8;
      const u32 word = Element::to_word(stored);
      return Element::is_integer ? static_cast<int>(word) : __uint_as_float(word);
    }
  };

  const Parameters& parameters_;
  const Tile& tile_;
};

/// One warp puts A's scales in a stage, as float32: those of all rows for each run of k that is promoted.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void fill_row_scales(const Parameters& parameters, const Tile& tile, u32 first_k, u32 stage) {
  Epilogue::RowScales::for_each([&]<class Port>() {
    const GlobalMatrix<Port> matrix(parameters, tile);
#pragma unroll 4
    for (u32 i = thread_in_warp(); i < Config::stage_depth / Config::promoted_depth * Config::tile_rows;
         i += warp_size) {
      const u32 source = matrix.source_of(tile.row + i % Config::tile_rows);
      const u32 k = first_k + i / Config::tile_rows * Config::promoted_depth;
      shared_at<u32>(stage + NarrowStage<Config>::row_scales + 4 * i) =
          source != no_row && k < parameters.geometry.depth ? Port::Element::to_word(*matrix.at(source, k)) : 0;
    }
  });
}

}  // namespace gemmsmith::device
