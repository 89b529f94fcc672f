#pragma once

// The `schedule` kernel, which lists the groups of a ragged K for the product after it, longest first.

#include "cuda/device/common/groups.cuh"

namespace gemmsmith::device {

/// Ranking takes time with the square of the groups. With more than this many, they stay in their own order.
constexpr u32 most_ranked = 4096;

/// A warp ranks a group by counting those that go before it.
GEMMSMITH_DEVICE u32 rank_of(const Geometry& geometry, u32 group, u32 own_size) {
  u32 rank = 0;
#pragma unroll 4
  for (u32 other = threadIdx.x % warp_size; other < geometry.groups; other += warp_size) {
    const u32 size = span_of(geometry, other).size();
    if (size > own_size || (size == own_size && other < group)) ++rank;
  }
  return __reduce_add_sync(~0U, rank);
}
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void schedule_kernel(const Parameters& parameters) {
  const Geometry& geometry = parameters.geometry;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  await_previous_kernel();
  for (u32 group = thread / warp_size; group < geometry.groups; group += gridDim.x * blockDim.x / warp_size) {
    const Span own = span_of(geometry, group);
    const u32 rank = geometry.groups <= most_ranked ? rank_of(geometry, group, own.size()) : group;
    if (thread % warp_size == 0) geometry.longest_first[rank] = {own, group};
  }
}

}  // namespace gemmsmith::device
