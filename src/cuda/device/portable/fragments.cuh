#pragma once

// A warp's operands for one slice of k, in registers, and their product. `mma.sync` multiplies 16 indices of its *left*
// operand by 8 of its *right* one. The left one is A, unless B is sparse, as only that side can be.

#include "cuda/device/common/matrices.cuh"
#include "cuda/device/common/tf32.cuh"
#include "cuda/device/portable/scaled_mma.cuh"
#include "cuda/device/portable/stage.cuh"

namespace gemmsmith::device {

template <class Config>
using Left = Side<Config, !Config::sparse_b>;
template <class Config>
using Right = Side<Config, Config::sparse_b>;

/// A thread's sums. Sum n of an instruction has the left index `quad + n / 2 * 8` and the right one `2 * lane + n % 2`.
template <class Config, class Sum>
struct WarpSums {
  static constexpr int lefts = Left<Config>::per_warp / 16;
  static constexpr int rights = Right<Config>::per_warp / 8;
  Sum at[lefts][rights][4] = {};

  static GEMMSMITH_DEVICE u32 left_index(int left, int n) {
    return Left<Config>::first_of_warp() + 16 * left + FragmentMap<1>::row(thread_in_warp(), n);
  }
  static GEMMSMITH_DEVICE u32 right_index(int right, int n) {
    return Right<Config>::first_of_warp() + 8 * right + FragmentMap<1>::column(thread_in_warp(), n % 2);
  }
};

/// One side's words for each instruction. A word comes from a matrix of 8 indices by 16 bytes of k.
template <class Config, class Side, bool is_left>
struct Fragments {
  static constexpr int words = is_left || Left<Config>::is_sparse ? 4 : 2;
  static constexpr int count = Side::per_warp / (is_left ? 16 : 8);
  u32 of[count][words] = {};
  /// If the tensor cores apply scales: those of the quad's index, which on the left is 8 further in an odd thread.
  u32 scales[count] = {};

  GEMMSMITH_DEVICE void load(u32 stage, u32 slice) {
    constexpr u32 indices_at_once = is_left || words == 2 ? 16 : 8;
    const u32 k = slice * 32 / indices_at_once * matrix_depth;
#pragma unroll
    for (u32 i = 0; i < count * words / 4; ++i) {
      const auto offset = [&](u32 own_index, u32 own_k, u32 index, u32 further_k) {
        return stage + Side::values +
               StagedLayout::offset_of_sum(Side::offset(Side::first_of_warp() + own_index, own_k),
                                           Side::offset(i * indices_at_once + index, k + further_k));
      };
      const u32 thread = thread_in_warp();
      u32 loaded[4];
      if constexpr (Side::k_major || Config::operand_bytes == 2) {
        const u32 index = index_of(thread / 8) + (Side::k_major ? thread % 8 : 0);
        load_matrices<!Side::k_major>(
            shared_address(offset(index, k_of(thread / 8) + (Side::k_major ? 0 : thread % 8), 0, 0)), loaded);
      } else {
#pragma unroll
        for (u32 matrix = 0; matrix < 4; ++matrix)
          loaded[matrix] = shared_at<u32>(offset(thread / 4, thread % 4, index_of(matrix), k_of(matrix)));
      }
#pragma unroll
      for (u32 matrix = 0; matrix < 4; ++matrix) of[(4 * i + matrix) / words][matrix % words] = loaded[matrix];
    }
  }

  GEMMSMITH_DEVICE void load_scales(u32 stage, u32 slice) {
    using Scales = Either<Config::scale_words == 1, u8, Either<Config::scale_words == 2, u16, u32>>;
    const u32 own = Side::first_of_warp() + thread_in_warp() / 4 + (is_left ? thread_in_warp() % 2 * 8 : 0);
#pragma unroll
    for (int i = 0; i < count; ++i)
      scales[i] = shared_at<Scales>(stage + Side::scale_words(own + i * (is_left ? 16 : 8)) + slice * sizeof(Scales));
  }

  template <u32 change(u32)>
  GEMMSMITH_DEVICE Fragments changed() const {
    Fragments result;
#pragma unroll
    for (int i = 0; i < count * words; ++i) result.of[i / words][i % words] = change(of[i / words][i % words]);
    return result;
  }

 private:
  static constexpr u32 matrix_depth = 16 / Config::operand_bytes;

  static GEMMSMITH_SHARED u32 index_of(u32 matrix) { return 8 * (is_left ? matrix % 2 : matrix / words); }
  static GEMMSMITH_SHARED u32 k_of(u32 matrix) { return matrix_depth * (is_left ? matrix / 2 : matrix % words); }
};

template <class Config>
class SliceOperands {
  using LeftFragments = Fragments<Config, Left<Config>, true>;
  using RightFragments = Fragments<Config, Right<Config>, false>;
  static constexpr bool is_sparse = Left<Config>::is_sparse;

 public:
  static constexpr u32 slices = is_sparse ? sparse_stage_slices : stage_slices;

  /// They start as zeros.
  GEMMSMITH_DEVICE SliceOperands() {
#pragma unroll
    for (u32& word : positions_) word = 0x44444444;
  }

  GEMMSMITH_DEVICE void load(u32 stage, u32 slice) {
    left_.load(stage, slice);
    right_.load(stage, slice);
    if constexpr (Config::scale_words > 0) {
      left_.load_scales(stage, slice);
      right_.load_scales(stage, slice);
    }
    if constexpr (is_sparse) {
#pragma unroll
      for (int i = 0; i < LeftFragments::count; ++i)
        positions_[i] = Left<Config>::positions(stage).word(Left<Config>::first_of_warp() + 16 * i, slice);
    }
  }

  template <class Sums>
  GEMMSMITH_DEVICE void multiply(Sums& sums) const {
    if constexpr (Config::is_tf32x3) {
      multiply_floats(sums);
    } else if constexpr (Config::operand_bytes == 4) {
      const LeftFragments left = left_.template changed<nearest_tf32>();
      const RightFragments right = right_.template changed<nearest_tf32>();
      for_each_instruction([&](int i, int j) { Config::mma(sums.at[i][j], left.of[i], right.of[j]); });
    } else if constexpr (Config::scale_words > 0) {
      for_each_instruction([&](int i, int j) {
        scaled_mma<Config::kind, is_same<typename Config::Activation, float8_e5m2>,
                   is_same<typename Config::Weight, float8_e5m2>, 0>(sums.at[i][j], left_.of[i], right_.of[j],
                                                                     left_.scales[i], right_.scales[j]);
      });
    } else if constexpr (is_sparse) {
      for_each_instruction([&](int i, int j) { Config::mma(sums.at[i][j], left_.of[i], right_.of[j], positions_[i]); });
    } else {
      for_each_instruction([&](int i, int j) { Config::mma(sums.at[i][j], left_.of[i], right_.of[j]); });
    }
  }

 private:
  /// Back and forth, so that each instruction shares an operand with the last.
  template <class Visit>
  static GEMMSMITH_DEVICE void for_each_instruction(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < LeftFragments::count; ++i) {
#pragma unroll
      for (int j = 0; j < RightFragments::count; ++j) visit(i, i % 2 == 0 ? j : RightFragments::count - 1 - j);
    }
  }

  /// The tensor cores round their sums toward zero, so each starts afresh. The high terms come first, so that it is
  /// their sign that an overflow has.
  template <class Sums>
  GEMMSMITH_DEVICE void multiply_floats(Sums& sums) const {
    const LeftFragments left_high = left_.template changed<high_tf32>(), left_low = left_.template changed<low_tf32>();
    const RightFragments right_high = right_.template changed<high_tf32>(),
                         right_low = right_.template changed<low_tf32>();
    for_each_instruction([&](int i, int j) {
      float fresh[4] = {};
      Config::mma(fresh, left_high.of[i], right_high.of[j]);
      Config::mma(fresh, left_low.of[i], right_high.of[j]);
      Config::mma(fresh, left_high.of[i], right_low.of[j]);
#pragma unroll
      for (int n = 0; n < 4; ++n) sums.at[i][j][n] += fresh[n];
    });
  }

  LeftFragments left_;
  RightFragments right_;
  u32 positions_[LeftFragments::count];
};

}  // namespace gemmsmith::device
