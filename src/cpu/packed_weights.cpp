#include "cpu/packed_weights.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.hpp"
#include "cpu/word_decoders.hpp"
#include "epilogue/cpu_functions.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr std::int64_t line_bytes = sizeof(Words);
/// The vectors in a row of a slab.
constexpr std::int64_t slab_vectors = slab_columns / word_lanes;
/// A word has at most this many k, and all of them must share a scale.
constexpr std::int64_t finest_scales = NibbleDecoder::per_word;

/// Packed weights, or a table of scales in the same layout.
struct Slabs {
  Words* data = nullptr;
  /// Of each slab, with its padding.
  std::int64_t rows = 0;

  Slabs() = default;
  Slabs(std::int64_t live_rows, std::int64_t columns, Scratch& scratch) : rows(round_up(live_rows, slab_row_multiple)) {
    data = reinterpret_cast<Words*>(scratch.reserve(rows * round_up(columns, slab_columns)));
  }
  /// The 16 columns from a multiple of 16 on. Those of the next row are `slab_vectors` further.
  Words* at(std::size_t row, std::size_t column) const {
    return data + (column / slab_columns * rows + row) * slab_vectors + column % slab_columns / word_lanes;
  }
};

/// Row r of `slabs` has the scales of the `depth` k from `r * depth - skipped` on.
struct ScaleTable {
  Slabs slabs;
  std::int64_t depth = 1;
  std::int64_t skipped = 0;
};

/// What one call packs: `depth` k of `stored`, whose rows are k, or bytes with two.
struct PackingJob {
  Factor stored;
  std::int64_t depth;
  Slabs to;
  ScaleTable scales = {};
};

/// Copies the starts of some lines to `count` vectors, and fills up with zeros.
void copy_with_zeros(const std::byte* from, std::int64_t stride, std::int64_t lines, std::int64_t length, Words* to,
                     int count) {
  std::fill_n(to, count, Words{});
  for (std::int64_t i = 0; i < lines; ++i) {
    auto* bytes = reinterpret_cast<std::byte*>(to + i);
    const std::byte* rest = from + i * stride;
    // Pieces of fixed sizes are single moves.
#pragma GCC unroll 7
    for (int piece = line_bytes; piece > 0; piece /= 2) {
      if ((length & piece) == 0) continue;
      std::memcpy(bytes, rest, piece);
      bytes += piece;
      rest += piece;
    }
  }
}

/// Four rounds of a perfect shuffle transpose 16 by 16 words.
void transpose(Words (&square)[word_lanes]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Words mixed[word_lanes];
#pragma GCC unroll 8
    for (int i = 0; i < word_lanes / 2; ++i) {
      const Words &x = square[i], &y = square[i + word_lanes / 2];
      mixed[2 * i] = __builtin_shufflevector(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * i + 1] = __builtin_shufflevector(x, y, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int i = 0; i < word_lanes; ++i) square[i] = mixed[i];
  }
}

/// `per_row` is how many k a row of a slab has: 2 of bfloat16, or 1 of float32.
template <class Decoder, int per_row, bool scaled>
class Packer {
 public:
  Packer(const Decoder& decode, const PackingJob& job) : decode_(decode), job_(job) {}

  /// False if a value other than 0 met a scale that is too small.
  bool run() {
    job_.stored.column_major ? read_along_k() : read_along_n();
    std::uint32_t any = 0;
    for (int lane = 0; lane < word_lanes; ++lane) any |= endangered_[lane];
    return any == 0;
  }

 private:
  using Stored = Decoder::Stored;
  static constexpr int per_word = Decoder::per_word;
  static constexpr int per_stored = per_word * sizeof(Stored) / 4;

  const std::byte* line(std::int64_t index) const {
    return static_cast<const std::byte*>(job_.stored.data) + index * job_.stored.stride * sizeof(Stored);
  }

  void note_small_scales(const Words& words, const Words& scales) {
    constexpr auto least = std::bit_cast<std::uint32_t>(least_scaled_bfloat16);
    if constexpr (scaled && per_row == 2) endangered_ |= words & -((scales - least) >> 31);
  }

  void decode(const Words& words, int index, const Words& scales, Words& bits) const {
    Reals reals = {};
    decode_(words, index, reals);
    if constexpr (scaled) reals *= reinterpret_cast<Reals>(scales);
    bits = reinterpret_cast<Words>(reals);
  }

  /// Writes a row from an element of `first` and, for bfloat16, one of `second`. Those have no bits in their low
  /// halves.
  void write(const Words& first, int first_index, const Words& second, int second_index, const Words& scales,
             Words* to) const {
    Words low, high;
    decode(first, first_index, scales, low);
    if constexpr (per_row == 2) {
      decode(second, second_index, scales, high);
      low = low >> 16 | high;
    }
    *to = low;
  }

  /// Takes 16 columns at a time, and turns each square of their words so that a lane has a column.
  void read_along_k() {
    const std::int64_t columns = job_.stored.columns, bytes = job_.stored.rows * sizeof(Stored);
    const std::int64_t stride = job_.stored.stride * sizeof(Stored);
    const ScaleTable table = job_.scales;
    for (std::int64_t column = 0; column < columns; column += word_lanes) {
      Words* to = job_.to.at(0, column);
      const Words* next_scales = scaled ? table.slabs.at(0, column) : nullptr;
      Words scales = scaled ? *next_scales : Words{};
      std::int64_t scales_left = table.depth - table.skipped;
      // Meanwhile the next 16 lines are asked for one after another, since memory is fastest in its own order.
      const std::byte* next_line = line(column + word_lanes);
      std::int64_t next_byte = 0;
      for (std::int64_t byte = 0; byte < bytes; byte += line_bytes) {
        const std::int64_t length = std::min(line_bytes, bytes - byte);
        Words square[word_lanes];
        load_square(line(column) + byte, stride, columns - column, length, square);
#pragma GCC unroll 1
        for (int word = 0; 4 * word < length; ++word) {
          __builtin_prefetch(next_line + next_byte);
          next_byte += line_bytes;
          if (next_byte >= bytes) {
            next_line += stride;
            next_byte = 0;
          }
          if (scaled && scales_left == 0) {
            next_scales += slab_vectors;
            scales = *next_scales;
            scales_left = table.depth;
          }
          scales_left -= per_word;
          note_small_scales(square[word], scales);
#pragma GCC unroll 8
          for (int index = 0; index < per_word; index += per_row, to += slab_vectors)
            write(square[word], index, square[word], index + 1, scales, to);
        }
      }
    }
  }

  static void load_square(const std::byte* from, std::int64_t stride, std::int64_t lines, std::int64_t length,
                          Words (&square)[word_lanes]) {
    Words padded[word_lanes];
    if (lines < word_lanes || length < line_bytes) {
      copy_with_zeros(from, stride, std::min<std::int64_t>(lines, word_lanes), length, padded, word_lanes);
      from = reinterpret_cast<const std::byte*>(padded);
      stride = line_bytes;
    }
#pragma GCC unroll 16
    for (int i = 0; i < word_lanes; ++i, from += stride) std::memcpy(&square[i], from, line_bytes);
    transpose(square);
  }

  /// Columns lie side by side already, so each stored element only has to become a word.
  void read_along_n() {
    constexpr std::int64_t bytes_ahead = 8192;
    const std::int64_t columns = job_.stored.columns, stride = job_.stored.stride * sizeof(Stored);
    const std::int64_t ahead = round_up(ceil_div(bytes_ahead, columns * sizeof(Stored)), 2) * stride;
    const ScaleTable table = job_.scales;
    const Slabs slabs = job_.to;
    for (std::int64_t k = 0; k < job_.depth; k += per_row) {
      const std::byte* from = line(k / per_stored);
      const bool has_second_line = per_row > per_stored && k + 1 < job_.depth;
      const std::int64_t scale_row = (k + table.skipped) / table.depth;
      for (std::int64_t column = 0; column < columns; column += word_lanes, from += word_lanes * sizeof(Stored)) {
        const Words scales = scaled ? *table.slabs.at(scale_row, column) : Words{};
        Words first, second = {};
        load_lanes(from, columns - column, ahead, first);
        if (has_second_line) load_lanes(from + stride, columns - column, ahead, second);
        note_small_scales(first | second, scales);
        write(first, k % per_stored, per_stored == 2 ? first : second, per_stored - 1, scales,
              slabs.at(k / per_row, column));
      }
    }
  }

  static void load_lanes(const std::byte* from, std::int64_t count, std::int64_t ahead, Words& words) {
    __builtin_prefetch(from + ahead);
    Words padded;
    if (count < word_lanes) {
      copy_with_zeros(from, 0, 1, count * sizeof(Stored), &padded, 1);
      from = reinterpret_cast<const std::byte*>(&padded);
    }
    // Widened in one step, bytes would be moved one at a time.
    using Narrow [[gnu::vector_size(word_lanes * sizeof(Stored))]] = Stored;
    using Half [[gnu::vector_size(word_lanes * 2)]] = std::uint16_t;
    Narrow narrow;
    std::memcpy(&narrow, from, sizeof(narrow));
    if constexpr (sizeof(Stored) == 1) {
      words = __builtin_convertvector(__builtin_convertvector(narrow, Half), Words);
    } else {
      words = __builtin_convertvector(narrow, Words);
    }
  }

  Decoder decode_;
  PackingJob job_;
  Words endangered_ = {};
};

template <int per_row, bool scaled, class Decoder>
bool run_packer(const Decoder& decoder, const PackingJob& job) {
  bool is_exact = false;
  const auto run = [&] { is_exact = Packer<Decoder, per_row, scaled>(decoder, job).run(); };
  // oneDNN takes packed weights only on CPUs with AVX-512.
#ifdef __x86_64__
  if (epilogue::has_avx512()) epilogue::run_with_avx512(run);
#endif
  return is_exact;
}

bool pack(DType stored, int per_row, const PackingJob& job) {
  return with_decoder(stored, [&]<class Decoder>(const Decoder& decoder) {
    if (job.scales.slabs.data == nullptr) {
      if constexpr (Decoder::per_word >= 2) {
        if (per_row == 2) return run_packer<2, false>(decoder, job);
      }
      return run_packer<1, false>(decoder, job);
    }
    if constexpr (Decoder::per_word >= 4) {
      return per_row == 2 ? run_packer<2, true>(decoder, job) : run_packer<1, true>(decoder, job);
    }
    return false;
  });
}

std::optional<ScaleTable> table_of(const Cover& scales, std::int64_t depth, std::int64_t columns) {
  thread_local Scratch scratch;
  const problem::Blocks& blocks = scales.blocks();
  const Block stored = scales.stored(depth, columns);
  if (blocks.rows % finest_scales != 0 || blocks.first_row % finest_scales != 0) return {};
  const std::int64_t rows = stored.rows;
  const ScaleTable table{
      .slabs = Slabs(rows, columns, scratch), .depth = blocks.rows, .skipped = blocks.first_row % blocks.rows};
  const std::optional<Factor> lines = blocks.columns == 1 ? in_place(stored) : std::nullopt;
  if (lines && pack(stored.dtype, 1, {*lines, rows, table.slabs})) return table;
  for (std::int64_t column = 0; column < columns; column += slab_columns) {
    for (std::int64_t row = 0; row < rows; ++row) {
      scales.from(0, column).load_row(row * table.depth, std::min(slab_columns, columns - column),
                                      reinterpret_cast<float*>(table.slabs.at(row, column)));
    }
  }
  return table;
}

/// The block's elements, or its bytes if those hold two k each.
std::optional<Factor> stored_lines(const OperandBlock& b) {
  if (b.sparse) return {};
  if (!b.packed) return in_place(b.values);
  const problem::Blocks& blocks = b.packed->blocks();
  if (blocks.rows != 2 || blocks.first_row % 2 != 0 || b.values.rows % 2 != 0) return {};
  return in_place(b.packed->stored(b.values.rows, b.values.columns));
}

bool pack_directly(const OperandBlock& b, int per_row, const Slabs& slabs) {
  const std::optional<Factor> stored = stored_lines(b);
  const std::optional<ScaleTable> scales =
      stored && b.scales ? table_of(*b.scales, b.values.rows, b.values.columns) : ScaleTable();
  return stored && scales && pack(b.values.dtype, per_row, {*stored, b.values.rows, slabs, *scales});
}

}  // namespace

bool packs_directly(const problem::Matrix& b, const problem::Matrix* scales) {
  return (b.row_stride == 1 || b.column_stride == 1) && (!b.is_packed() || b.blocks.rows == 2) &&
         with_decoder(b.dtype, [](const auto&) { return true; }) &&
         (scales == nullptr || scales->blocks.rows % finest_scales == 0);
}

const void* pack_weights(const OperandBlock& b, DType dtype, Scratch& scratch) {
  const int per_row = dtype == DType::bfloat16 ? 2 : 1;
  const std::int64_t rows = ceil_div(b.values.rows, per_row), columns = b.values.columns;
  const Slabs slabs(rows, columns, scratch);
  if (!pack_directly(b, per_row, slabs)) {
    thread_local Scratch converted;
    const std::optional<Factor> copy = without_gaps(b, dtype, converted);
    if (!copy || !pack(dtype, per_row, {*copy, b.values.rows, slabs})) return nullptr;
  }
  for (std::int64_t column = 0; column < columns; column += slab_columns)
    std::fill_n(slabs.at(rows, column), (slabs.rows - rows) * slab_vectors, Words{});
  return slabs.data;
}

}  // namespace gemmsmith::cpu
