#pragma once

// Vectors of 16 lanes, for code that runs only on CPUs with AVX-512.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "epilogue/cpu_functions.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace gemmsmith::cpu {

constexpr int word_lanes = 16;
using Words [[gnu::vector_size(word_lanes * 4)]] = std::uint32_t;
using Reals [[gnu::vector_size(word_lanes * 4)]] = float;

/// Runs `loop`, compiled for AVX-512. It does nothing on a CPU that lacks it.
template <class Loop>
void run_on_lanes([[maybe_unused]] const Loop& loop) {
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::avx512) epilogue::run_with_avx512(loop);
#endif
}

/// Each lane of `found` is the entry of `table` at that of `indices`, modulo the number of lanes.
template <class Table, class Indices>
void look_up(const Table& table, const Indices& indices, Table& found) {
#ifdef __clang__
  found = __builtin_shufflevector(table, indices);
#else
  found = __builtin_shuffle(table, indices);
#endif
}

/// To nearest, and away from 0 at a tie. A NaN must have a fraction that fits.
inline void round_to_bfloat16(Reals& reals) {
  reals = reinterpret_cast<Reals>((reinterpret_cast<Words>(reals) + 0x8000) & 0xFFFF0000);
}

/// Puts two vectors of values that fit bfloat16, and so have no bits in their low halves, in one.
inline void pair_up(const Reals& first, const Reals& second, Words& pairs) {
  pairs = reinterpret_cast<Words>(first) >> 16 | reinterpret_cast<Words>(second);
}

#ifdef __x86_64__
/// Decodes the float16 in the low half of each word.
[[gnu::target("avx512bw,avx512vl")]] inline void widen_float16(const Words& words, Reals& reals) {
  reals = _mm512_maskz_cvtph_ps(-1, _mm512_maskz_cvtepi32_epi16(-1, reinterpret_cast<__m512i>(words)));
}

/// Widens `count` elements of `size` bytes, at most 16, to a word each. The other lanes are zero.
[[gnu::target("avx512bw,avx512vl")]] inline void load_widened(const std::byte* from, int size, int count,
                                                              Words& words) {
  const __mmask16 live = (1 << count) - 1;
  words = reinterpret_cast<Words>(size == 1   ? _mm512_maskz_cvtepu8_epi32(-1, _mm_maskz_loadu_epi8(live, from))
                                  : size == 2 ? _mm512_maskz_cvtepu16_epi32(-1, _mm256_maskz_loadu_epi16(live, from))
                                              : _mm512_maskz_loadu_epi32(live, from));
}

/// Reads up to 16 `lines` of `length` bytes, from 1 to 64. Lane i of `square[j]` is then word j of line i, or zero.
[[gnu::target("avx512bw,avx512vl"), gnu::noinline]] inline void load_transposed(const std::byte* from,
                                                                                std::int64_t stride, int lines,
                                                                                int length, Words* square) {
  Words rows[word_lanes];
  if (lines == word_lanes && length == sizeof(Words)) {
#pragma GCC unroll 16
    for (int i = 0; i < word_lanes; ++i) std::memcpy(&rows[i], from + i * stride, sizeof(Words));
  } else {
    const __mmask64 live = ~std::uint64_t{0} >> (sizeof(Words) - length);
#pragma GCC unroll 16
    for (int i = 0; i < word_lanes; ++i)
      rows[i] = i < lines ? reinterpret_cast<Words>(_mm512_maskz_loadu_epi8(live, from + i * stride)) : Words{};
  }
  // Four rounds of a perfect shuffle transpose 16 by 16 words.
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Words mixed[word_lanes];
#pragma GCC unroll 8
    for (int i = 0; i < word_lanes / 2; ++i) {
      const Words &x = rows[i], &y = rows[i + word_lanes / 2];
      mixed[2 * i] = __builtin_shufflevector(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * i + 1] = __builtin_shufflevector(x, y, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int i = 0; i < word_lanes; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < word_lanes; ++i) square[i] = rows[i];
}
#else
// These are never called, since `run_on_lanes` runs nothing here.
inline void widen_float16(const Words&, Reals&) {}
inline void load_widened(const std::byte*, int, int, Words&) {}
inline void load_transposed(const std::byte*, std::int64_t, int, int, Words*) {}
#endif

}  // namespace gemmsmith::cpu
