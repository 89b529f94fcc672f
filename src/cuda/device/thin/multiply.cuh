#pragma once

// One warp's share of a `thin` tile: every `warps`-th line of 128 bytes of the tile's weights, straight from global
// memory into `mma.sync`, as its left operand. A thread takes 16 adjacent bytes of a line at a time, and the same k of
// A. The order of k within an instruction is then not the usual one, which is harmless as both operands share it.

#include "cuda/device/common/groups.cuh"
#include "cuda/device/common/weight_packets.cuh"

namespace gemmsmith::device {

/// An instruction multiplies two *octets* of 8 columns by a *half* of the rows. A quad of threads loads one of each.
constexpr int octets = thin_columns / 8;

GEMMSMITH_DEVICE u32 own_quad() { return threadIdx.x % warp_size / 4; }

/// Calls `visit(octet, column)` with this thread's column of each octet that lies in the panel of `Port`.
template <class Config, class Port, class Visit>
GEMMSMITH_DEVICE void for_each_octet(const Geometry& geometry, const Tile& tile, const Visit& visit) {
  constexpr int per_panel = octets / Config::panels;
#pragma unroll
  for (int i = 0; i < per_panel; ++i) {
    visit(Port::word * per_panel + i,
          min(tile.column * Config::interleave + 8 * i + own_quad(), geometry.width * Config::interleave - 1));
  }
}

/// A thread's sums: of its own column of each octet, in two adjacent rows of each half.
template <class Sum, int halves>
struct OctetSums {
  Sum of_instruction[halves][octets / 2][4] = {};

  /// Calls `visit(sum, half, octet, row)`, where `row` counts within the half.
  template <class Visit>
  GEMMSMITH_DEVICE void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < halves * octets * 2; ++i) {
      const int half = i / 2 / octets;
      const int octet = i / 2 % octets;
      visit(of_instruction[half][octet / 2][i % 4], half, octet, threadIdx.x % 4 * 2 + i % 2);
    }
  }
};

/// float32 takes plain multiply-adds, which keep up with memory at these few rows and need no terms. Each thread sums
/// its own k for all rows, and the threads of a quad add their sums up at the end.
template <int halves>
struct FloatSums {
  float of[8 * halves][octets] = {};

  /// `of_rows` has the same k as `weights`, of this quad's row in each half. Only the first `rows` matter.
  GEMMSMITH_DEVICE void add(const uint4 (&weights)[octets], const uint4 (&of_rows)[halves], u32 rows) {
#pragma unroll
    for (u32 row = 0; row < 8 * halves; ++row) {
      if (halves == 1 && row >= rows) break;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float a = __uint_as_float(__shfl_sync(~0U, word_of(of_rows[row / 8], k), row % 8 * 4 + threadIdx.x % 4));
#pragma unroll
        for (int i = 0; i < octets; ++i) of[row][i] = fmaf(a, __uint_as_float(word_of(weights[i], k)), of[row][i]);
      }
    }
  }

  GEMMSMITH_DEVICE OctetSums<float, halves> of_quad() const {
    OctetSums<float, halves> sums;
#pragma unroll
    for (u32 i = 0; i < 8 * halves * octets; ++i) {
      const u32 row = i / octets, octet = i % octets;
      float sum = of[row][octet] + __shfl_xor_sync(~0U, of[row][octet], 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (row % 8 / 2 == threadIdx.x % 4) sums.of_instruction[row / 8][octet / 2][octet % 2 * 2 + row % 2] = sum;
    }
    return sums;
  }
};

/// One line of the operands, in registers as far as it is not in the L1 cache. A *side* is 64 of its 128 bytes.
template <class Config, class Epilogue, int halves>
struct ThinLine {
  using Groups = PacketGroups<Config, Epilogue>;
  /// The bytes of A for each byte of B.
  static constexpr int ratio = Config::stage_depth * Config::operand_bytes / line_bytes;
  /// Hopper's `mma.sync` has no fp8 of its own, so two such operands both become float16.
  static constexpr bool widens = Config::operand_bytes == 1 && !Config::Activation::is_integer;
  /// The words of either operand that a word of B makes.
  static constexpr int expansion = widens ? 2 : ratio;
  /// Where scaled weights become bfloat16 for its range, an A of float16 is multiplied as two of those.
  static constexpr bool a_has_two_terms = Config::a_has_two_terms;
  using Wide = Either<widens, float16, Either<a_has_two_terms, bfloat16, typename Config::Wide>>;

  bool exists[2];
  uint4 weights[2][octets];
  Groups groups[2][octets];

  /// `rows` point at this thread's first packet of A.
  template <class Sums>
  GEMMSMITH_DEVICE void multiply(const uint4* const (&rows)[halves], Sums& sums, int first_side = 0,
                                 int sides = 2) const {
    if constexpr (Groups::may_be_small) {
      if (__all_sync(~0U, Groups::are_small(groups[0]) && Groups::are_small(groups[1])))
        return multiply_as<true>(rows, sums, first_side, sides);
    }
    multiply_as<false>(rows, sums, first_side, sides);
  }

  GEMMSMITH_DEVICE void multiply_floats(const uint4* const (&rows)[halves], u32 count, FloatSums<halves>& sums) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint4 of_rows[halves] = {};
      read_rows(rows, side, 0, of_rows);
      sums.add(weights[side], of_rows, count);
    }
  }

 private:
  GEMMSMITH_DEVICE void read_rows(const uint4* const (&rows)[halves], int side, int packet, uint4 (&to)[halves]) const {
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      if (exists[side]) to[half] = rows[half][4 * side * ratio + packet];
    }
  }

  template <bool is_small, class Sums>
  GEMMSMITH_DEVICE void multiply_as(const uint4* const (&rows)[halves], Sums& sums, int first_side, int sides) const {
#pragma unroll
    for (int i = first_side * ratio; i < (first_side + sides) * ratio; ++i) {
      const int side = i / ratio;
      uint4 of_rows[halves] = {};
      read_rows(rows, side, i % ratio, of_rows);
#pragma unroll
      for (int first = 0; first < (widens ? 8 : 4); first += 2)
        multiply_words<is_small>(of_rows, first, side, 4 * (i % ratio) + first, sums);
    }
  }

  /// An instruction takes two words of each row and column, once they are expanded.
  template <bool is_small, class Sums>
  GEMMSMITH_DEVICE void multiply_words(const uint4 (&of_rows)[halves], int of_a, int side, int of_b, Sums& sums) const {
#pragma unroll
    for (int pair = 0; pair < octets / 2; ++pair) {
      const auto word = [&](int i) { return word_of_b<is_small>(side, 2 * pair + i % 2, of_b + i / 2); };
      const u32 columns[] = {word(0), word(1), word(2), word(3)};
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        u32 rows[] = {word_of_a(of_rows[half], of_a), word_of_a(of_rows[half], of_a + 1)};
        if constexpr (a_has_two_terms)
          Config::mma(sums.of_instruction[half][pair], columns, {take_remainder(rows[0]), take_remainder(rows[1])});
        Config::mma(sums.of_instruction[half][pair], columns, rows);
      }
    }
  }

  static GEMMSMITH_DEVICE u32 word_of_a(const uint4& words, int index) {
    if constexpr (widens) return Config::Activation::widened(word_of(words, index / 2) >> index % 2 * 16);
    // See `place_of_pair`.
    if constexpr (ratio == 4 && !Groups::fragment_order)
      return halves_of(word_of(words, index / 2), word_of(words, 2 + index / 2), index % 2 != 0);
    return word_of(words, index);
  }

  template <bool is_small>
  GEMMSMITH_DEVICE u32 word_of_b(int side, int octet, int index) const {
    if constexpr (expansion == 1) {
      return word_of(weights[side][octet], index);
    } else {
      return groups[side][octet].template pair<Wide, is_small>(weights[side][octet], index);
    }
  }

  /// Turns a pair of float16 into one of bfloat16, and returns what that loses, which is one of bfloat16 too.
  static GEMMSMITH_DEVICE u32 take_remainder(u32& pair) {
    const u32 low = float16::low_word(pair);
    const u32 high = float16::high_word(pair);
    const auto rest_of = [](u32 word) {
      const float difference = __uint_as_float(word) - __uint_as_float(word & 0xFFFF0000);
      return __float_as_uint(difference == difference ? difference : 0);
    };
    pair = halves_of(low, high, true);
    return halves_of(rest_of(low), rest_of(high), true);
  }
};

/// `halves` is 1 if the tile has no more than 8 rows.
template <class Config, class Epilogue, int halves>
class ThinMultiplier {
  using ColumnScales = Either<Config::groups_per_packet == 0, typename Epilogue::ColumnScales, PortList<>>;
  static constexpr bool promotes = Epilogue::RowScales::words + ColumnScales::words > 0;
  static constexpr int octets_per_panel = octets / Config::panels;
  static constexpr u32 packet_depth = Config::stage_depth / 8;
  using Line = ThinLine<Config, Epilogue, halves>;

 public:
  using Sums = OctetSums<typename Config::Sum, halves>;

  GEMMSMITH_DEVICE ThinMultiplier(const Parameters& parameters, const Tile& tile)
      : parameters_(parameters), row_count_(tile.row_end - tile.row) {
    Epilogue::Weights::for_each([&]<class Port>() {
      for_each_octet<Config, Port>(parameters.geometry, tile, [&](int octet, u32 column) {
        weights_[octet] = start_of<Port>(tile, column) + 16 * first_packet();
        groups_[octet].find(parameters, tile, Port::word, column);
      });
    });
    ColumnScales::for_each([&]<class Port>() {
      for_each_octet<Config, Port>(parameters.geometry, tile, [&](int octet, u32 column) {
        column_scales_[octet] = start_of<Port>(tile, column);
      });
    });
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      const u32 row = min(tile.row + 8 * half + own_quad(), tile.row_end - 1);
      const auto start = [&]<class Port>() {
        const u32 source = GlobalMatrix<Port>(parameters, tile).source_of(row);
        if (Port::gathered && source == no_row) has_row_[half] = false;
        return start_of<Port>(tile, source != no_row ? source : 0);
      };
      has_row_[half] = true;
      Epilogue::Activations::for_each([&]<class Port>() {
        rows_[half] = reinterpret_cast<const uint4*>(start.template operator()<Port>()) + first_packet() * Line::ratio;
      });
      Epilogue::RowScales::for_each([&]<class Port>() { row_scales_[half] = start.template operator()<Port>(); });
    }
  }

  GEMMSMITH_DEVICE Sums multiply() {
    Sums sums;
    FloatSums<halves> floats;
#pragma unroll 1
    for (u32 k = threadIdx.x / warp_size * Config::stage_depth; k < parameters_.geometry.depth;
         k += Config::warps * Config::stage_depth, advance()) {
      const Line line = load_line(k + threadIdx.x % 4 * packet_depth);
      if constexpr (Config::operand_bytes == 4) {
        line.multiply_floats(rows_, row_count_, floats);
      } else if constexpr (promotes) {
#pragma unroll
        for (int side = 0; side < 2; side += Config::sides_per_scale) promote(line, k, side, sums);
      } else {
        line.multiply(rows_, sums);
      }
    }
    if constexpr (Config::operand_bytes == 4) sums = floats.of_quad();
    sums.for_each(
        [&](auto& sum, int half, int, u32 row) { sum = __shfl_sync(~0U, has_row_[half], 4 * row) != 0 ? sum : 0; });
    return sums;
  }

 private:
  static GEMMSMITH_DEVICE u32 first_packet() { return threadIdx.x / warp_size * 8 + threadIdx.x % 4; }

  template <class Port>
  GEMMSMITH_DEVICE const u8* start_of(const Tile& tile, u32 row) const {
    return reinterpret_cast<const u8*>(GlobalMatrix<Port>(parameters_, tile).start_of(row));
  }

  GEMMSMITH_DEVICE Line load_line(u32 k) const {
    Line line;
#pragma unroll
    for (int side = 0; side < 2; ++side) line.exists[side] = k + 4 * side * packet_depth < parameters_.geometry.depth;
#pragma unroll
    for (int i = 0; i < 2 * octets; ++i)
      line.weights[i % 2][i / 2] = load_weights(weights_[i / 2] + i % 2 * 64, line.exists[i % 2]);
#pragma unroll
    for (int i = 0; i < 2 * octets; ++i) {
      const int side = i % 2, octet = i / 2;
      line.groups[side][octet] = groups_[octet].template load<true>(parameters_, octet / octets_per_panel,
                                                                    k + 4 * side * packet_depth, line.exists[side]);
    }
    return line;
  }

  GEMMSMITH_DEVICE void advance() {
#pragma unroll
    for (const u8*& weights : weights_) weights += Config::warps * line_bytes;
#pragma unroll
    for (const uint4*& row : rows_) row += Config::warps * 8 * Line::ratio;
  }

  template <class Port>
  GEMMSMITH_DEVICE float scale_at(const u8* start, u32 k) const {
    const auto* scales = reinterpret_cast<const typename Port::Element::Stored*>(start);
    return __uint_as_float(Port::Element::to_word(scales[GlobalMatrix<Port>(parameters_, {}).column_offset(k)]));
  }

  /// Sums the sides of a line that share their scales afresh, from `side` on, and adds that times those scales.
  GEMMSMITH_DEVICE void promote(const Line& line, u32 k, int side, Sums& sums) const {
    if (side > 0) k = min(k + 4 * packet_depth, parameters_.geometry.depth - 1);
    float rows[2] = {1, 1};
    float columns[octets] = {1, 1, 1, 1};
    Epilogue::RowScales::for_each([&]<class Port>() {
#pragma unroll
      for (int half = 0; half < halves; ++half) rows[half] = scale_at<Port>(row_scales_[half], k);
    });
    ColumnScales::for_each([&]<class Port>() {
      for_each_octet<Config, Port>(parameters_.geometry, {},
                                   [&](int octet, u32) { columns[octet] = scale_at<Port>(column_scales_[octet], k); });
    });
    OctetSums<typename Config::Partial, halves> partials;
    line.multiply(rows_, partials, side, Config::sides_per_scale);
    const auto* partial = &partials.of_instruction[0][0][0];
    sums.for_each([&](float& sum, int half, int octet, u32 row) {
      sum = fmaf(*partial++, __shfl_sync(~0U, rows[half], 4 * row) * columns[octet], sum);
    });
  }

  const Parameters& parameters_;
  u32 row_count_;
  const u8* weights_[octets];
  ColumnGroups<Config, Epilogue> groups_[octets];
  const u8* column_scales_[octets];
  const uint4* rows_[halves];
  const u8* row_scales_[halves];
  bool has_row_[halves];
};

}  // namespace gemmsmith::device
