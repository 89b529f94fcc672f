#pragma once

// Copies of boxes between a tensor in global memory and shared memory. One thread issues each.

#include "barriers.cuh"
#include "ports.cuh"

namespace gemmsmith::device {

// A tensor map has 2 axes, or 5 in a batched kernel. The operands %0 to %5 are the map and its coordinates.
// clang-format off
#define GEMMSMITH_TMA(opcode, modifiers, after, ...)                                                                  \
  if constexpr (batched) {                                                                                            \
    asm volatile(opcode ".5d" modifiers " [%0, {%1, %2, %3, %4, %5}]" after                                           \
                 :: "l"(map_), "r"(inner), "r"(outer), "r"(batch_[0]), "r"(batch_[1]), "r"(batch_[2]), __VA_ARGS__    \
                 : "memory");                                                                                         \
  } else {                                                                                                            \
    asm volatile(opcode ".2d" modifiers " [%0, {%1, %2}]" after                                                       \
                 :: "l"(map_), "r"(inner), "r"(outer), "n"(0), "n"(0), "n"(0), __VA_ARGS__ : "memory");               \
  }
// clang-format on

/// One matrix of a tensor that has a tensor map. Loads fill what lies outside it with zeros, and stores skip that.
template <bool batched>
class TmaMatrix {
 public:
  GEMMSMITH_DEVICE TmaMatrix(const Parameters& parameters, int tensor, int map, const Tile& tile)
      : map_(&parameters.maps[map]) {
#pragma unroll
    for (int axis = 0; axis < batch_axes; ++axis) {
      // In the map, an axis that is broadcast has size 1.
      batch_[axis] = parameters.tensors[tensor].batch_strides[axis] != 0 ? tile.batch[axis] : 0;
    }
  }

  GEMMSMITH_DEVICE void load(u32 inner, u32 outer, u32 to, Barrier full) const {
      GEMMSMITH_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6],", ", [%7];",
                    "r"(to), "r"(full.address))}
  /// Writes to the same place, and signals the same barrier, in each block of the cluster whose bit is in `ranks`.
  GEMMSMITH_DEVICE void multicast(u32 inner, u32 outer, u32 to, Barrier full, u16 ranks) const {
      GEMMSMITH_TMA("cp.async.bulk.tensor",
                    ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6],", ", [%7], %8;",
                    "r"(to), "r"(full.address), "h"(ranks))} GEMMSMITH_DEVICE void store(u32 inner, u32 outer,
                                                                                         u32 from) const {
      GEMMSMITH_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group", ", [%6];", "r"(from))} GEMMSMITH_DEVICE
      void prefetch_to_l2(u32 inner, u32 outer) const {
    GEMMSMITH_TMA("cp.async.bulk.prefetch.tensor", ".L2.global", ";", "n"(0))
  }

 private:
  const TensorMap* map_;
  u32 batch_[batch_axes];
};

#undef GEMMSMITH_TMA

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
