#pragma once

// The `scatter` kernel, which is the transpose of `combine`. A block owns some rows of the output. It reads all the
// indices, and links the slots that name each of its rows into lists. Then it adds each row's terms in the order of
// their slots, so no sum needs an atomic.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/routing/parameters.hpp"

namespace gemmsmith::device {

constexpr u32 no_slot = ~0U;
constexpr int scatter_warps = scatter_threads / warp_size;

/// A warp links its own run of the slots. It goes backwards and prepends, so each list is in rising order.
GEMMSMITH_DEVICE void link_slots(const ScatterParameters& parameters, u32 first_row, u32* heads) {
  constexpr int ahead = 4;
  constexpr u32 step = ahead * warp_size;
  const u32 lane = threadIdx.x % warp_size, slots = parameters.slots;
  const u32 run = ((slots + scatter_warps - 1) / scatter_warps + step - 1) / step * step;
  const u32 begin = threadIdx.x / warp_size * run;
  for (u32 end = begin + run; end > begin; end -= step) {
    Index indices[ahead];
#pragma unroll
    for (int i = 0; i < ahead; ++i) {
      const u32 slot = end - (i + 1) * warp_size + lane;
      if (slot < slots) indices[i] = Index::load(parameters.rows, slot);
    }
#pragma unroll
    for (int i = 0; i < ahead; ++i) {
      const u32 slot = end - (i + 1) * warp_size + lane, row = indices[i].low - first_row;
      const bool is_own = indices[i].is_within(parameters.rows) && row < parameters.rows_per_block;
      if (!__any_sync(~0U, is_own)) continue;
      const u32 peers = __match_any_sync(~0U, is_own ? row : no_slot), later = peers >> lane >> 1;
      if (is_own) parameters.next[slot] = later != 0 ? slot + __ffs(later) : heads[row];
      __syncwarp();
      if (is_own && lane + 1 == __ffs(peers)) heads[row] = slot;
      __syncwarp();
    }
  }
}

template <class Config>
GEMMSMITH_DEVICE void scatter_kernel(const ScatterParameters& parameters) {
  static_assert(requires { has<typename Config::Term, typename Config::Sum>(); });
  using Term = typename Config::Term;
  using Sum = typename Config::Sum;
  constexpr u32 per_lane = 8, width = per_lane * warp_size;
  __shared__ u32 heads[scatter_warps][scatter_most_rows];
  const u32 warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const u32 first_row = blockIdx.x * parameters.rows_per_block;
  for (u32 row = lane; row < parameters.rows_per_block; row += warp_size) heads[warp][row] = no_slot;
  __syncwarp();
  await_previous_kernel();
  link_slots(parameters, first_row, heads[warp]);
  __syncthreads();

  const u32 per_row = (parameters.columns + width - 1) / width;
  const u32 rows = min(parameters.rows_per_block, parameters.rows.limit - first_row);
  for (u32 item = warp; item < rows * per_row; item += scatter_warps) {
    const u32 row = item / per_row, first_column = item % per_row * width + lane;
    float sums[per_lane] = {};
    for (int list = 0; list < scatter_warps; ++list) {
      for (u32 slot = heads[list][row]; slot != no_slot; slot = parameters.next[slot]) {
        const float weight = parameters.weights != nullptr ? parameters.weights[slot] : 1.0F;
        const auto* terms = static_cast<const typename Term::Stored*>(parameters.terms) +
                            slot / parameters.top_k * parameters.term_row_stride;
#pragma unroll
        for (u32 i = 0; i < per_lane; ++i) {
          const u32 column = first_column + i * warp_size;
          if (column >= parameters.columns) continue;
          sums[i] += weight * __uint_as_float(Term::to_word(terms[column * parameters.term_column_stride]));
        }
      }
    }
    auto* out = static_cast<typename Sum::Stored*>(parameters.out) + u64{first_row + row} * parameters.columns;
#pragma unroll
    for (u32 i = 0; i < per_lane; ++i) {
      const u32 column = first_column + i * warp_size;
      if (column < parameters.columns) out[column] = Sum::from_word(__float_as_uint(sums[i]));
    }
  }
}

}  // namespace gemmsmith::device
