#pragma once

// Reads a thread's weights from a stage, and makes them wgmma's left operand. Of each slice of 16 k, the thread q of a
// quad needs the pairs at k = 2q and 2q + 8, in each of its two columns.

#include "cuda/device/common/matrices.cuh"
#include "cuda/device/narrow/table.cuh"

namespace gemmsmith::device {

template <class Config>
class WeightFragments {
  using Stage = NarrowStage<Config>;
  using Table = ScaleTable<Config>;
  using Decoder = typename Table::Decoder;
  using Pair = Pairs<typename Config::Activation>;
  using Entry = typename Table::Entry;
  static constexpr u32 line = Stage::panel_line;
  /// The k of a batch that one entry serves.
  static constexpr u32 entry_depth = Config::scales_each_k                   ? 8
                                     : Config::granule < Config::batch_depth ? Config::granule
                                                                             : Config::batch_depth;

 public:
  static constexpr int slices = Config::batch_depth / slice_depth;

  GEMMSMITH_DEVICE WeightFragments(NarrowThread<Config> thread, u32 codebook) : codebook_(codebook) {
    const u32 lane = thread_in_warp(), first = thread.in_panel(thread.warp % warps_per_group * 16);
    const u32 own = thread.in_panel(thread.column(0));
    // `ldmatrix` takes an address from each thread.
    const u32 start = !Config::b_k_major         ? lane * line + first * Config::weight_bits / 128 * 16
                      : Config::fragment_order   ? (first + lane % 16) * line + lane / 16 * 16
                      : Config::weight_bits == 4 ? own * line
                                                 : own * line + lane % 4 * 2;
    weights_ = Stage::b + thread.panel() * Stage::panel_bytes + swizzled(start, line);
    table_ = Config::scales_each_k ? Table::offset(thread.panel(), own / Config::granule, lane % 4)
                                   : Table::offset(thread.panel(), 0, Table::entry_of(own));
    shift_ = thread.warp % 2 * 8;
  }

  /// The entry of the batch that was loaded last, if it has only one.
  GEMMSMITH_DEVICE const Entry& entry() const { return entries_[0]; }

  /// Starts the loads for the batch at `k`. All of a stage's batches must be loaded, in order.
  GEMMSMITH_DEVICE void load(u32 stage, u32 k) {
#pragma unroll
    for (u32 at = 0; at < Config::batch_depth; at += 8) {
      if (at % entry_depth == 0 && (Config::scales_each_k || (k + at) % Config::granule == 0))
        entries_[at / entry_depth] = load_entry(stage, k + at);
      load_words(stage + weights_, k + at);
    }
  }

  /// `lacks_gain` is the stage's: see `Scaling::power`.
  GEMMSMITH_DEVICE void decode(u32 k, bool lacks_gain, u32 (&operands)[slices][4]) const {
    const auto each = [&](const auto& step) {
#pragma unroll
      for (int i = 0; i < 4 * slices; ++i)
        step(operands[i / 4][i % 4], k + i / 2 * 8, entries_[i / 2 * 8 / entry_depth], i % 2);
    };
    each([&](u32& pair, u32 at, const Entry& entry, int half) { pair = centred(decoded(at, half), entry, half); });
    if (Config::scaling == Scaling::power ? __builtin_expect(lacks_gain, 0) : Config::scaling != Scaling::factor)
      each([](u32& pair, auto&&...) { pair = Decoder::times_gain(pair); });
    each([&](u32& pair, u32, const Entry& entry, int half) { pair = scaled(pair, entry, half); });
  }

 private:
  GEMMSMITH_DEVICE Entry load_entry(u32 stage, u32 k) const {
    if constexpr (Table::words == 0) return {};
    const u32 index = Config::scales_each_k ? k / 2 : k / Config::granule * (Table::places / 2);
    return shared_object<Entry>(stage + table_ + index * sizeof(Entry));
  }

  /// What lies `lines` and `bytes` from this thread's `start`.
  static GEMMSMITH_DEVICE u32 place(u32 start, u32 lines, u32 bytes) {
    constexpr u32 swizzled_bits = line - 16;
    return (start ^ (bytes & swizzled_bits)) + (bytes & ~swizzled_bits) + lines * line;
  }

  /// Which word has the pair at `k` of one of this thread's columns.
  static GEMMSMITH_DEVICE int word_of(u32 k, int half) {
    if (!Config::b_k_major) return k % Config::batch_depth / 8;
    return (Config::weight_bits == 4 ? k / 32 % 2 : k % Config::batch_depth / 8) * 2 + half;
  }

  /// Loads the words that start with the pairs at `k`, if any do. `ldmatrix` brings four.
  GEMMSMITH_DEVICE void load_words(u32 start, u32 k) {
    auto& words = reinterpret_cast<u32(&)[4]>(words_[word_of(k, 0)]);
    if constexpr (!Config::b_k_major) {
      if (k % 32 == 0) load_matrices<true>(place(start, k, 0), words);
    } else if constexpr (Config::fragment_order) {
      if (k % 64 == 0) load_matrices<false>(place(start, 0, k / 2), words);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (Config::weight_bits == 8) {
          words[half] = shared_object<u16>(place(start, 8 * half, k));
        } else if (k % 32 == 0) {
          words[half] = in_fragment_order(shared_object<uint4>(place(start, 8 * half, k / 2)));
        }
      }
    }
  }

  /// This thread's word of 32 codes that lie in plain order. Its pairs are the byte q of each of their words.
  static GEMMSMITH_DEVICE u32 in_fragment_order(uint4 codes) {
    const u32 bytes = 0x4040 + thread_in_warp() % 4 * 0x1111;
    const u32 even = __byte_perm(codes.x, codes.z, bytes), odd = __byte_perm(codes.y, codes.w, bytes);
    return __byte_perm(select_bits(0x0F0F0F0F, even, odd << 4), select_bits(0x0F0F0F0F, even >> 4, odd), 0x7610);
  }

  GEMMSMITH_DEVICE u32 decoded(u32 k, int half) const {
    const auto pair = [&](u32 word, int index) { return Decoder::pair(word, index, codebook_); };
    const u32 word = words_[word_of(k, half)];
    if constexpr (Config::b_k_major) return pair(word, k / 8 % 4);
    return Config::weight_bits == 4 ? pair(word >> shift_, half) : pair(__byte_perm(word, 0, 0x20 + 0x11 * half), 0);
  }

  /// A word of an entry, for both k of a pair in one of this thread's columns.
  static GEMMSMITH_DEVICE u32 own(u32 word, int half) { return Config::scales_each_k ? word : Pair::twice(word, half); }

  static GEMMSMITH_DEVICE u32 centred(u32 pair, const Entry& entry, int half) {
    if constexpr (Config::has_zero_points) return Pair::minus(pair, own(entry.at[Table::words - 1], half));
    return Decoder::minus_bias(pair);
  }

  static GEMMSMITH_DEVICE u32 scaled(u32 pair, const Entry& entry, int half) {
    if constexpr (Config::scaling == Scaling::factor || Config::scaling == Scaling::power)
      return Pair::times(pair, own(entry.at[0], half));
    if constexpr (Config::scaling == Scaling::two_terms)
      return Pair::times_terms(pair, own(entry.at[0], half), own(entry.at[1], half));
    return pair;
  }

  u32 codebook_;
  /// Within a stage.
  u32 weights_, table_;
  /// Two warps share a word of a transposed 4-bit B.
  u32 shift_;
  u32 words_[4 * slices];
  Entry entries_[Config::batch_depth / entry_depth];
};

}  // namespace gemmsmith::device
