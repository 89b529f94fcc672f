#pragma once

// The real instructions that the model needs beyond those of the common headers.

#include "cuda/device/common/barriers.cuh"
#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device::model {

GEMMSMITH_DEVICE u32 own_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

GEMMSMITH_DEVICE u32 cluster_blocks() {
  u32 blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

GEMMSMITH_DEVICE u32 dynamic_shared_bytes() {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

GEMMSMITH_DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

GEMMSMITH_DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// The threads of a warp need not be converged.
template <u32 number, u32 threads>
GEMMSMITH_DEVICE void meet_at_barrier() {
  asm volatile("barrier.sync %0, %1;" ::"n"(number), "n"(threads) : "memory");
}

GEMMSMITH_DEVICE void load_box(u32 to, const TensorMap* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

/// Has TMA fetch what this thread has just written to global memory.
GEMMSMITH_DEVICE void deliver(u32 to, const uint4* from, u32 barrier) {
  __threadfence();
  asm volatile(
      "fence.proxy.async.global;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];" ::"r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(barrier)
      : "memory");
}

}  // namespace gemmsmith::device::model
