#pragma once

// The first stage of a reduction, which every kernel shares. A port with `Access::reduced` gets one partial result for
// every `piece_rows` rows if it is reduced `across_rows`, and for every tile's width if `across_columns`.

#include "cuda/device/common/ports.cuh"

namespace gemmsmith::device {

/// Folds the totals of the threads whose indices differ only in the bits `threads`. The whole warp calls it.
template <class Port, u32 threads>
GEMMSMITH_DEVICE u32 fold_across(u32 total) {
#pragma unroll
  for (u32 bit = 1; bit < warp_size; bit *= 2) {
    if ((threads & bit) != 0) total = Fold<Port>::of(total, __shfl_xor_sync(~0U, total, bit));
  }
  return total;
}

template <class Config, class Port>
class Partials {
 public:
  GEMMSMITH_DEVICE Partials(const Parameters& parameters, const Tile& tile) : matrix_(parameters, tile) {}

  /// What a position adds to the result, which is nothing if it is padding.
  GEMMSMITH_DEVICE u32 term(u32 row, u32 column, u32 word) const {
    return matrix_.contains(row, column) ? word : Fold<Port>::identity;
  }

  /// Has the first of `threads` write their `fold_across`. Each gives the first position that its total covers.
  template <u32 threads>
  GEMMSMITH_DEVICE void write(u32 row, u32 column, int lane, u32 total) const {
    total = fold_across<Port, threads>(total);
    if ((threadIdx.x & threads) != 0 || !matrix_.contains(row, column)) return;
    *matrix_.at(Port::across_rows ? row / piece_rows : row,
                Port::across_columns ? column / Config::tile_width : column * Port::lanes + lane) = total;
  }

 private:
  GlobalMatrix<Port> matrix_;
};

/// Running totals, with a word for each lane of each output. Only those of reduced ports take registers.
template <class Outputs, int count>
struct Totals {
  Words<Outputs> of[count];

  GEMMSMITH_DEVICE Totals() {
    Outputs::template for_each_with<Access::reduced>([&]<class Port>() {
#pragma unroll
      for (int i = 0; i < count * Port::lanes; ++i)
        of[i / Port::lanes].at[Port::word + i % Port::lanes] = Fold<Port>::identity;
    });
  }

  template <class Port>
  GEMMSMITH_DEVICE void add(int index, int lane, u32 term) {
    of[index].at[Port::word + lane] = Fold<Port>::of(of[index].at[Port::word + lane], term);
  }

  /// Returns a total, and starts it anew.
  template <class Port>
  GEMMSMITH_DEVICE u32 take(int index, int lane = 0) {
    const u32 total = of[index].at[Port::word + lane];
    of[index].at[Port::word + lane] = Fold<Port>::identity;
    return total;
  }
};

}  // namespace gemmsmith::device
