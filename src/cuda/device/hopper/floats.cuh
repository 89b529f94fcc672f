#pragma once

// A float32 A that passes through registers on its way to the tensor cores. That serves tf32 where A is not contiguous
// along K, and float32 at full precision, where A becomes terms there and B has come as terms: see terms.cuh.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/terms.cuh"
#include "cuda/device/hopper/operands.cuh"

namespace gemmsmith::device {

/// One warp's 16 rows of the stage at `stage`, from `first_row` of the tile on.
template <class Config>
struct StageFloats {
  static constexpr int sums = Config::tile_columns / 2;
  static constexpr int term_slices = Config::stage_depth / slice_depth;
  u32 stage;
  u32 first_row;

  /// wgmma's A for each slice of 8 k.
  GEMMSMITH_DEVICE void read_tf32(u32 (&words)[stage_slices][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * stage_slices; ++i) words[i / 4][i % 4] = own<u32>(1, i % 2 * 8, i / 2 * 4);
  }

  /// wgmma's A for each term, and each slice of 16 k.
  GEMMSMITH_DEVICE void read_terms(u32 (&words)[float_terms][term_slices][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * term_slices; ++i) {
      const u32 row = i % 2 * 8, k = i / 2 * 8;
      const float2 pair =
          Config::a_k_major ? own<float2>(2, row, k) : float2{own<float>(2, row, k), own<float>(2, row, k + 1)};
      u32 terms[float_terms];
      find_terms(pair.x, pair.y, terms);
#pragma unroll
      for (int term = 0; term < float_terms; ++term) words[term][i / 4][i % 4] = terms[term];
    }
  }

  /// Adds one k step's sums of terms to the totals. Where such a sum is not well within float32's range, some number
  /// had no terms or their scale overflowed, and plain float32 takes its place. The result has `rows` rows in the tile.
  GEMMSMITH_DEVICE void promote(float (&partials)[sums], float (&totals)[sums], u32 rows) const {
    const auto is_sound = [](float sum) { return fabsf(sum) < 0x1p126F; };
    float magnitudes[4] = {};
#pragma unroll
    for (int i = 0; i < sums; ++i)
      magnitudes[i % 4] = i < 4 ? fabsf(partials[i]) : magnitudes[i % 4] + fabsf(partials[i]);
    // Rows past the result are whatever the stage held before.
    const auto is_spoilt = [&](int half) {
      return own_row() + 8 * half < rows && !is_sound(magnitudes[2 * half] + magnitudes[2 * half + 1]);
    };
    if (__builtin_expect(__any_sync(~0U, is_spoilt(0) || is_spoilt(1)), 0)) {
#pragma unroll 1
      for (u32 k = 0; k < Config::stage_depth; ++k) {
        const float a[] = {shared_at<float>(stage + offset_of_a(own_row(), k)),
                           shared_at<float>(stage + offset_of_a(own_row() + 8, k))};
#pragma unroll
        for (int column = 0; column < sums / 2; ++column) {
          const float b = exact_b(column / 2 * 8 + column % 2, k);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const int i = column / 2 * 4 + half * 2 + column % 2;
            totals[i] = is_sound(partials[i]) ? totals[i] : fmaf(a[half], b, totals[i]);
          }
        }
      }
#pragma unroll
      for (float& partial : partials) partial = is_sound(partial) ? partial : 0;
    }
#pragma unroll
    for (int i = 0; i < sums; ++i) totals[i] = fmaf(partials[i], 1 / term_scale / term_scale, totals[i]);
  }

 private:
  GEMMSMITH_DEVICE u32 own_row() const { return first_row + thread_in_warp() / 4; }

  static GEMMSMITH_DEVICE u32 offset_of_a(u32 row, u32 k) { return Stage<Config>::A::offset(row, k); }

  /// What lies `row` and `k` from this thread's first element, where each thread has `run` adjacent k.
  template <class T>
  GEMMSMITH_DEVICE T own(u32 run, u32 row, u32 k) const {
    const u32 first = offset_of_a(own_row(), thread_in_warp() % 4 * run);
    return shared_at<T>(stage + StagedLayout::offset_of_sum(first, offset_of_a(row, k)));
  }

  /// At `column` from this thread's first.
  GEMMSMITH_DEVICE float exact_b(u32 column, u32 k) const {
    using Panel = typename Stage<Config>::Panel;
    const u32 first = stage + Stage<Config>::a_bytes +
                      StagedLayout::offset_of_sum(Panel::offset(thread_in_warp() % 4 * 2, k), Panel::offset(column, 0));
    const auto term = [&](int index) { return shared_at<u16>(first + index * Stage<Config>::term_bytes); };
    return from_stored_terms(term(0), term(1), term(2));
  }
};

}  // namespace gemmsmith::device
