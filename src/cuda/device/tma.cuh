#pragma once

// Copies of boxes between a tensor in global memory and shared memory. One thread issues each.

#include "barriers.cuh"
#include "ports.cuh"

namespace gemmsmith::device {

// A tensor map has 2 axes, or 5 in a batched kernel. The operands %0 to %5 are the map and its coordinates.
#define GEMMSMITH_TMA(before, after, ...)                                                                       \
  if constexpr (batched) {                                                                                      \
    asm volatile(before("5d") " [%0, {%1, %2, %3, %4, %5}]" after::"l"(map_), "r"(inner), "r"(outer),           \
                 "r"(batch_[0]), "r"(batch_[1]), "r"(batch_[2]), __VA_ARGS__                                    \
                 : "memory");                                                                                   \
  } else {                                                                                                      \
    asm volatile(before("2d") " [%0, {%1, %2}]" after::"l"(map_), "r"(inner), "r"(outer), "n"(0), "n"(0), "n"(0), \
                 __VA_ARGS__                                                                                    \
                 : "memory");                                                                                   \
  }
#define GEMMSMITH_LOAD(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%7],"
#define GEMMSMITH_MULTICAST(rank)                                                                      \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster" \
  ".L2::cache_hint [%7],"
#define GEMMSMITH_STORE(rank) "cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group.L2::cache_hint"
#define GEMMSMITH_PREFETCH(rank) "cp.async.bulk.prefetch.tensor." rank ".L2.global.L2::cache_hint"

/// One matrix of a tensor that has a tensor map. Loads fill what lies outside it with zeros, and stores skip that.
template <bool batched>
class TmaMatrix {
 public:
  GEMMSMITH_DEVICE TmaMatrix(const Parameters& parameters, int tensor, int map, const Tile& tile)
      : map_(&parameters.maps[map]), policy_(parameters.tensors[tensor].l2_policy) {
#pragma unroll
    for (int axis = 0; axis < batch_axes; ++axis) {
      // In the map, an axis that is broadcast has size 1.
      batch_[axis] = parameters.tensors[tensor].batch_strides[axis] != 0 ? tile.batch[axis] : 0;
    }
  }

  GEMMSMITH_DEVICE void load(u32 inner, u32 outer, u32 to, Barrier full) const {
    GEMMSMITH_TMA(GEMMSMITH_LOAD, ", [%8], %6;", "l"(policy_), "r"(to), "r"(full.address))
  }
  /// Writes to the same place, and signals the same barrier, in each block of the cluster whose bit is in `ranks`.
  GEMMSMITH_DEVICE void multicast(u32 inner, u32 outer, u32 to, Barrier full, u16 ranks) const {
    GEMMSMITH_TMA(GEMMSMITH_MULTICAST, ", [%8], %9, %6;", "l"(policy_), "r"(to), "r"(full.address), "h"(ranks))
  }
  GEMMSMITH_DEVICE void store(u32 inner, u32 outer, u32 from) const {
    GEMMSMITH_TMA(GEMMSMITH_STORE, ", [%7], %6;", "l"(policy_), "r"(from))
  }
  GEMMSMITH_DEVICE void prefetch_to_l2(u32 inner, u32 outer) const {
    GEMMSMITH_TMA(GEMMSMITH_PREFETCH, ", %6;", "l"(policy_))
  }

 private:
  const TensorMap* map_;
  u64 policy_;
  u32 batch_[batch_axes];
};

#undef GEMMSMITH_TMA
#undef GEMMSMITH_LOAD
#undef GEMMSMITH_MULTICAST
#undef GEMMSMITH_STORE
#undef GEMMSMITH_PREFETCH

GEMMSMITH_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Every thread that wrote shared memory calls this, before they synchronise and one of them has TMA read it.
GEMMSMITH_DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Closes this thread's group of stores.
GEMMSMITH_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until TMA has read the shared memory of all but this thread's newest `pending` groups of stores.
template <int pending>
GEMMSMITH_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace gemmsmith::device
