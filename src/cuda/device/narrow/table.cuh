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
    Entry entry{};
    if constexpr (Config::scaling == Scaling::factor || Config::scaling == Scaling::power) {
      entry.at[0] = Pair::of(scales[0], scales[1]);
      if constexpr (Config::scaling == Scaling::factor && Decoder::gain != 1)
        entry.at[0] = Pair::times(entry.at[0], Pair::of(Decoder::gain / gain_of_sums, Decoder::gain / gain_of_sums));
    } else if constexpr (Config::scaling == Scaling::two_terms) {
      entry.at[0] = Pair::of(Pair::first_term(scales[0]), Pair::first_term(scales[1]));
      entry.at[1] = Pair::of(Pair::second_term(scales[0]), Pair::second_term(scales[1]));
    } else if constexpr (Config::scaling == Scaling::promoted) {
      entry.at[0] = __float_as_uint(scales[0]);
      entry.at[1] = __float_as_uint(scales[1]);
    }
    if constexpr (Config::has_zero_points)
      entry.at[words - 1] = Pair::of(zero_points[0] + Decoder::bias, zero_points[1] + Decoder::bias);
    return entry;
  }
};

/// One warp fills a step's table. A thread takes a *job* at a time: 8 or 16 places of one row, in whole entries.
/// What lies past K gets a scale of 0.
template <class Config, class Epilogue>
class TableLoader {
  using Table = ScaleTable<Config>;
  using Scales =
      Either<(Epilogue::Microscales::words > 0), typename Epilogue::Microscales, typename Epilogue::ColumnScales>;
  static constexpr int size = Config::job_places;
  /// Whether a job's places are neighbours. Otherwise they are two runs of 4.
  static constexpr bool is_one_run = Table::pairs_neighbours || size == 16;
  static constexpr u32 per_row = Table::places / size;
  static constexpr u32 per_panel = Table::words > 0 ? Table::rows* per_row : 0;
  static constexpr u32 rounds = divide_up(per_panel, warp_size);
  /// The rounds whose loads are in flight together.
  static constexpr u32 held = rounds < Config::table_rounds        ? rounds
                              : rounds % Config::table_rounds == 0 ? Config::table_rounds
                                                                   : 1;

 public:
  GEMMSMITH_DEVICE TableLoader(const Parameters& parameters, const Tile& tile, u32 k)
      : parameters_(parameters), tile_(tile), k_(k) {}

  /// Starts the first loads, so that they are in flight while the stage is still in use.
  GEMMSMITH_DEVICE void start() {
    if constexpr (per_panel > 0) load<held>(thread_in_warp(), rounds_);
  }

  GEMMSMITH_DEVICE void fill(u32 stage, u16& lacks_gain) {
    if constexpr (per_panel > 0) {
      u32 codes = store<true>(thread_in_warp(), rounds_, stage);
#pragma unroll 1
      for (u32 first = held * warp_size; first < per_panel; first += held * warp_size) {
        load<held>(first + thread_in_warp(), rounds_);
        codes |= store<true>(first + thread_in_warp(), rounds_, stage);
      }
      if constexpr (Config::scaling == Scaling::power) {
        // The scales of real weights are far below 2.
        const bool has_large = __any_sync(~0U, (codes & 0x80808080) != 0);
        if (thread_in_warp() == 0) lacks_gain = has_large;
#pragma unroll 1
        for (u32 number = thread_in_warp(); has_large && number < per_panel; number += warp_size) {
          Round again[1];
          load<1>(number, again);
          store<false>(number, again, stage);
        }
      }
    }
  }

  /// Brings what `fill` would read into the L2 cache.
  GEMMSMITH_DEVICE void prefetch() const {
    const auto touch = [&]<class Port>() {
#pragma unroll 1
      for (u32 i = thread_in_warp(); i < per_panel; i += warp_size) {
        if (exists(spot_of(job(i), 0))) asm volatile("prefetch.global.L2 [%0];" ::"l"(address_of<Port>(job(i), 0)));
      }
    };
    Scales::for_each(touch);
    Epilogue::ZeroPoints::for_each(touch);
  }

 private:
  struct Job {
    u32 row, index;
  };

  /// Neighbouring threads take what is likely to lie side by side. Each `round` is a warp's worth of jobs further.
  static GEMMSMITH_DEVICE Job job(u32 number, int round = 0) {
    constexpr u32 inner = Config::scales_in_runs ? per_row : Table::rows;
    if constexpr (warp_size % inner != 0) number += round * warp_size, round = 0;
    const u32 outer = number / inner + round * (warp_size / inner);
    return Config::scales_in_runs ? Job{outer, number % inner} : Job{number % inner, outer};
  }

  /// Where the `i`-th of a job's elements lies, from its first.
  static GEMMSMITH_DEVICE u32 distance(int i) { return is_one_run ? i : i / 4 * 8 + i % 4; }

  struct Spot {
    u32 column, k;
  };
  GEMMSMITH_DEVICE Spot spot_of(Job job, int i) const {
    const u32 place = (is_one_run ? size * job.index : job.index / 2 * 16 + job.index % 2 * 4) + distance(i);
    return {tile_.column * Config::interleave + (Config::scales_each_k ? job.row * Config::granule : place),
            k_ + (Config::scales_each_k ? place : job.row * Config::granule)};
  }
  GEMMSMITH_DEVICE bool exists(Spot spot) const {
    return spot.column < parameters_.geometry.width * Config::interleave & spot.k < parameters_.geometry.depth;
  }

  /// Where places are adjacent in memory, their address takes no division.
  template <class Port, bool in_runs = false>
  GEMMSMITH_DEVICE const typename Port::Element::Stored* address_of(Job job, int i) const {
    const GlobalMatrix<Port> matrix(parameters_, tile_);
    const Spot spot = spot_of(job, in_runs ? 0 : i);
    if constexpr (!in_runs) return matrix.at(spot.column, spot.k);
    return (Config::scales_each_k ? matrix.start_of(spot.column) + spot.k : matrix.at(0, spot.k) + spot.column) +
           distance(i);
  }

  /// A job's elements of one tensor, as they are stored. If they lie `in_runs`, each run is one load. If they are all
  /// `the_same`, there is only one.
  template <class Ports, bool in_runs, bool the_same = false>
  struct Loaded {
    GEMMSMITH_DEVICE void load(const TableLoader& /*loader*/, int /*panel*/, Job /*job*/) {}
    GEMMSMITH_DEVICE float at(int /*i*/) const { return 0; }
  };
  template <class First, class... Others, bool in_runs, bool the_same>
  struct Loaded<PortList<First, Others...>, in_runs, the_same> {
    using Element = typename First::Element;
    static constexpr int bytes = sizeof(typename Element::Stored), length = !in_runs ? 1 : size == 16 ? 16 : 4;
    struct alignas(length* bytes < 16 || !in_runs ? length * bytes : 16) Packet {
      Either<in_runs, u32, typename Element::Stored> words[in_runs ? length * bytes / 4 : 1];
    };
    static constexpr int distinct = the_same ? 1 : size;
    Packet packets[distinct / length];

    GEMMSMITH_DEVICE void load(const TableLoader& loader, int panel, Job job) {
      PortList<First, Others...>::for_each([&]<class Port>() {
#pragma unroll
        for (int i = 0; Port::word == panel && i < distinct; i += length) {
          const auto* from = loader.template address_of<Port, in_runs>(job, i);
          packets[i / length] = {};
          if (loader.exists(loader.spot_of(job, i))) packets[i / length] = *reinterpret_cast<const Packet*>(from);
        }
      });
    }

    /// The word that has an element, and where in it that starts.
    GEMMSMITH_DEVICE auto word_of(int i) const { return packets[i % distinct / length].words[i % length * bytes / 4]; }
    static GEMMSMITH_DEVICE int byte_of(int i) { return i % length * bytes % 4; }

    GEMMSMITH_DEVICE float at(int i) const {
      u32 word = 0;
      if constexpr (in_runs && is_same<Element, float8<false>>) {
        const u16 pair = word_of(i) >> byte_of(i) / 2 * 16;
        word = i % 2 == 0 ? Element::low_word(pair) : Element::high_word(pair);
      } else if constexpr (in_runs) {
        word = Element::to_word(word_of(i) >> byte_of(i) * 8);
      } else {
        word = Element::to_word(word_of(i));
      }
      return Element::is_integer ? static_cast<int>(word) : __uint_as_float(word);
    }

    /// Two MX scales below 2, times 2^126. Their bytes have no sign, so copies of that make the zeros between them.
    GEMMSMITH_DEVICE u32 powers(int low, int high) const {
      u32 spread = word_of(low);
      asm("prmt.b32 %0, %0, %1, %2;"
          : "+r"(spread)
          : "r"(u32{word_of(high)}), "r"(0xC480 + 0x11 * byte_of(low) + 0x1100 * byte_of(high)));
      return spread * 0x80 + 0x3F003F00;
    }
  };

  /// A job in each panel.
  struct Round {
    Loaded<Scales, Config::scales_in_runs, Config::one_scale_per_job> scales[Config::panels];
    Loaded<typename Epilogue::ZeroPoints, Config::zero_points_in_runs> zero_points[Config::panels];
  };

  template <int count>
  GEMMSMITH_DEVICE void load(u32 first, Round* into) const {
#pragma unroll
    for (int i = 0; i < count * Config::panels; ++i) {
      const int round = i / Config::panels, panel = i % Config::panels;
      const Job own = per_panel % warp_size == 0 ? job(first, round) : job((first + round * warp_size) % per_panel);
      into[round].scales[panel].load(*this, panel, own);
      into[round].zero_points[panel].load(*this, panel, own);
    }
  }

  /// Returns the bits of all MX scales that took a gain.
  template <bool with_gain, int count>
  GEMMSMITH_DEVICE u32 store(u32 first, const Round (&loaded)[count], u32 stage) const {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < count * Config::panels; ++i) {
      const int round = i / Config::panels, panel = i % Config::panels;
      const auto& scales = loaded[round].scales[panel];
      const auto& zero_points = loaded[round].zero_points[panel];
      struct alignas(16) {
        typename Table::Entry of[size / 2];
      } entries;
#pragma unroll
      for (int j = 0; j < size / 2; ++j) {
        const int low = Table::pairs_neighbours ? 2 * j : j, high = low + (Table::pairs_neighbours ? 1 : size / 2);
        if constexpr (with_gain && Config::scaling == Scaling::power) {
          entries.of[j].at[0] = scales.powers(low, high);
          codes |= scales.word_of(low) | scales.word_of(high);
        } else {
          entries.of[j] = Table::make({scales.at(low), scales.at(high)}, {zero_points.at(low), zero_points.at(high)});
        }
      }
      const Job own = job(first, round);
      if (per_panel % warp_size == 0 || first + round * warp_size < per_panel)
        shared_object<decltype(entries)>(stage + Table::offset(panel, own.row, size / 2 * own.index)) = entries;
    }
    return codes;
  }

  const Parameters& parameters_;
  const Tile& tile_;
  u32 k_;
  Round rounds_[held > 0 ? held : 1];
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
      shared_object<u32>(stage + NarrowStage<Config>::row_scales + 4 * i) =
          source != no_row && k < parameters.geometry.depth ? Port::Element::to_word(*matrix.at(source, k)) : 0;
    }
  });
}

}  // namespace gemmsmith::device
