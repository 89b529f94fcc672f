#pragma once

// Copies of boxes between a tensor in global memory and shared memory. One thread issues each.

#include "cuda/device/common/barriers.cuh"
#include "cuda/device/common/ports.cuh"

namespace gemmsmith::device {

// A tensor map has 2 axes and the kernel's batch axes. The operands %0 to %5 are the map and its coordinates.
// clang-format off
#define GEMMSMITH_TMA_OF_RANK(text, third, fourth, fifth, ...) \
  asm volatile(text :: "l"(map_), "r"(inner), "r"(outer), third, fourth, fifth, __VA_ARGS__ : "memory")
#define GEMMSMITH_TMA(opcode, modifiers, after, ...)                                                                  \
  do {                                                                                                                \
    if constexpr (batch_rank == 0) {                                                                                  \
      GEMMSMITH_TMA_OF_RANK(opcode ".2d" modifiers " [%0, {%1, %2}]" after, "n"(0), "n"(0), "n"(0), __VA_ARGS__);     \
    } else if constexpr (batch_rank == 1) {                                                                           \
      GEMMSMITH_TMA_OF_RANK(opcode ".3d" modifiers " [%0, {%1, %2, %3}]" after,                                       \
                            "r"(batch_[0]), "n"(0), "n"(0), __VA_ARGS__);                                             \
    } else {                                                                                                          \
      GEMMSMITH_TMA_OF_RANK(opcode ".5d" modifiers " [%0, {%1, %2, %3, %4, %5}]" after,                               \
                            "r"(batch_[0]), "r"(batch_[1]), "r"(batch_[2]), __VA_ARGS__);                             \
    }                                                                                                                 \
  } while (false)
// clang-format on

/// One matrix of a tensor that has a tensor map. Loads fill what lies outside it with zeros, and stores skip that.
template <int batch_rank>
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

  /// One matrix of a map of windows: see `window_lines`.
  GEMMSMITH_DEVICE TmaMatrix window(u32 line) const {
    TmaMatrix matrix = *this;
    matrix.batch_[0] = line;
    return matrix;
  }

  GEMMSMITH_DEVICE void load(u32 inner, u32 outer, u32 to, Barrier full, u64 policy = keep_in_l2) const {
    GEMMSMITH_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6],",
                  ", [%7], %8;", "r"(to), "r"(full.address), "l"(policy));
  }
  /// Writes to the same place, and signals the same barrier, in each block of the cluster whose bit is in `ranks`.
  GEMMSMITH_DEVICE void multicast(u32 inner, u32 outer, u32 to, Barrier full, u16 ranks, u64 policy) const {
    GEMMSMITH_TMA("cp.async.bulk.tensor",
                  ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%6],",
                  ", [%7], %8, %9;", "r"(to), "r"(full.address), "h"(ranks), "l"(policy));
  }
  GEMMSMITH_DEVICE void store(u32 inner, u32 outer, u32 from) const {
    GEMMSMITH_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group", ", [%6];", "r"(from));
  }
  GEMMSMITH_DEVICE void prefetch_to_l2(u32 inner, u32 outer, u64 policy = keep_in_l2) const {
    GEMMSMITH_TMA("cp.async.bulk.prefetch.tensor", ".L2.global.L2::cache_hint", ", %6;", "l"(policy));
  }

 private:
  const TensorMap* map_;
  u32 batch_[batch_axes];
};

#undef GEMMSMITH_TMA
#undef GEMMSMITH_TMA_OF_RANK

/// Loads a multiple of 16 bytes that are adjacent and aligned to 16.
GEMMSMITH_DEVICE void load_bytes(const void* from, u32 bytes, u32 to, Barrier full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address)
               : "memory");
}

GEMMSMITH_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Orders what threads have put in shared memory before later reads of it by TMA or wgmma.
GEMMSMITH_DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Closes this thread's group of stores.
GEMMSMITH_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until TMA has read the shared memory of all but this thread's newest `pending` groups of stores.
template <int pending>
GEMMSMITH_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace gemmsmith::device
