#pragma once

// The `schedule` kernel, which prepares a `Schedule` for the `hopper` kernel after it.

#include "groups.cuh"

namespace gemmsmith::device {

/// A warp ranks a group by counting those that go before it.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void schedule_kernel(const Parameters& parameters) {
  const Geometry& geometry = parameters.geometry;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  await_previous_kernel();
  if (thread == 0) geometry.schedule->tickets = 0;
  for (u32 group = thread / warp_size; group < geometry.groups; group += gridDim.x * blockDim.x / warp_size) {
    const Span own = span_of(geometry, group);
    u32 rank = 0;
#pragma unroll 4
    for (u32 other = thread % warp_size; other < geometry.groups; other += warp_size) {
      const u32 size = span_of(geometry, other).size();
      if (size > own.size() || (size == own.size() && other < group)) ++rank;
    }
    rank = __reduce_add_sync(~0U, rank);
    if (thread % warp_size == 0) geometry.schedule->longest_first[rank] = {own, group};
  }
}

}  // namespace gemmsmith::device
