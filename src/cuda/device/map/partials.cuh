#pragma once

// The product of a `map` kernel that ends a split K: the sum of the partial sums, in the order of k. Each lane has a
// port, whose rows are padded to whole runs.

#include "cuda/device/common/runs.cuh"

namespace gemmsmith::device {

template <class Config, class Sources>
GEMMSMITH_DEVICE void add_partials(const Parameters& parameters, const Tile& at, RunSums<Config>& sums) {
  constexpr u32 in_flight = 4;
  const u32 terms = parameters.geometry.splits.value;
  if (at.row >= at.row_end || at.column >= parameters.geometry.width) return;
  Sources::for_each([&]<class Port>() {
    using Sum = Either<Port::Element::is_integer, int, float>;
    struct alignas(16) Term {
      Sum at[Config::run];
    };
    const u32* first = GlobalMatrix<Port>(parameters, at).at(at.row, at.column);
    Term total = {};
#pragma unroll 1
    for (u32 term = 0; term < terms; term += in_flight) {
      Term loaded[in_flight] = {};
#pragma unroll
      for (u32 i = 0; i < in_flight; ++i) {
        if (term + i < terms)
          loaded[i] = *reinterpret_cast<const Term*>(first + (term + i) * parameters.geometry.split_width);
      }
#pragma unroll
      for (u32 i = 0; i < in_flight * Config::run; ++i)
        total.at[i % Config::run] += loaded[i / Config::run].at[i % Config::run];
    }
#pragma unroll
    for (int i = 0; i < Config::run; ++i) sums[0][i][Port::word] = bits_as_float(total.at[i]);
  });
}

}  // namespace gemmsmith::device
