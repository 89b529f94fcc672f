#pragma once

// The ways in which Hopper's warps wait for each other.

#include "cuda/device/common/ring.hpp"
#include "cuda/device/common/shared.cuh"

namespace gemmsmith::device {

/// The same place in the shared memory of block `rank` of the cluster.
GEMMSMITH_DEVICE u32 address_in(u32 rank, u32 address) {
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// The same for a pointer.
template <class T>
GEMMSMITH_DEVICE const T* pointer_in(u32 rank, const T* pointer) {
  asm volatile("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

/// Waits for all threads of the cluster. After the first, each sees what the others have written. The second only keeps
/// a block's shared memory until the others have read it.
GEMMSMITH_DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }
GEMMSMITH_DEVICE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

/// True in one thread of a converged warp, always the same one.
GEMMSMITH_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// A barrier in shared memory that counts arrivals and, for TMA, bytes.
struct Barrier {
  u32 address;

  /// The `index`-th of the barriers that start at `offset`.
  static GEMMSMITH_DEVICE Barrier at(u32 offset, u32 index) { return {shared_address(offset) + 8 * index}; }

  GEMMSMITH_DEVICE void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  GEMMSMITH_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  GEMMSMITH_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Arrives at the barrier that has this address in block `rank` of the cluster.
  GEMMSMITH_DEVICE void arrive_in(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, address)) : "memory");
  }

  /// The barrier that has this address in block `rank`, for `announce` and `send` alone.
  GEMMSMITH_DEVICE Barrier in(u32 rank) const { return {address_in(rank, address)}; }
  /// Arrives, and has the barrier also wait for `bytes` from `send`.
  GEMMSMITH_DEVICE void announce(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Writes to `to`, an `address_in` the barrier's block, and counts the bytes at the barrier.
  GEMMSMITH_DEVICE void send(u32 to, uint4 words) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(address)
        : "memory");
  }
  /// Given floats as words, the compiler would keep a wgmma's sums as words too, and serialise the loop.
  GEMMSMITH_DEVICE void send(u32 to, float4 reals) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(reals.x), "f"(reals.y), "f"(reals.z), "f"(reals.w), "r"(address)
        : "memory");
  }
  /// Arrives once this thread's `cp.async` copies have landed.
  GEMMSMITH_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  GEMMSMITH_DEVICE void wait(u32 parity) const {
#ifdef GEMMSMITH_CHECK
    // After some 4 s the kernel stops with a fault, which the next call reports, and does not hang the GPU.
    asm volatile(
        "{.reg .pred p; .reg .b32 start, now;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "mov.u32 start, %%globaltimer_lo;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "mov.u32 now, %%globaltimer_lo; sub.u32 now, now, start; setp.lt.u32 p, now, 4000000000; @p bra again;\n"
        "trap;\n"
        "done:}" ::"r"(address),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address),
        "r"(parity)
        : "memory");
#endif
  }
};

/// A ring of buffers between those who fill them and those who use them. Each side keeps its own copy of this.
template <int size, u32 barriers_offset>
class Ring {
 public:
  GEMMSMITH_DEVICE explicit Ring(u32 used = size) : used_(used) {}

  /// One thread calls this, before the block synchronises.
  static GEMMSMITH_DEVICE void initialise(u32 fillers, u32 users) {
#pragma unroll
    for (int slot = 0; slot < size; ++slot) {
      Barrier::at(barriers_offset, slot).initialise(fillers);
      Barrier::at(barriers_offset, size + slot).initialise(users);
    }
  }

  GEMMSMITH_DEVICE u32 slot() const { return position_.slot; }
  GEMMSMITH_DEVICE Barrier full() const { return Barrier::at(barriers_offset, slot()); }
  GEMMSMITH_DEVICE Barrier empty() const { return Barrier::at(barriers_offset, size + slot()); }
  GEMMSMITH_DEVICE void wait_until_full() const { full().wait(position_.parity); }
  GEMMSMITH_DEVICE void wait_until_empty() const { empty().wait(position_.parity ^ 1); }
  GEMMSMITH_DEVICE void advance() { position_.step(used_); }
  GEMMSMITH_DEVICE void advance(u32 count) { position_.advance(count, used_); }
  /// The filler calls this last, as a block's shared memory must outlive other blocks' arrivals at its barriers.
  GEMMSMITH_DEVICE void drain() {
    for (u32 slot = 0; slot < used_; ++slot, advance()) wait_until_empty();
  }

 private:
  RingPosition<size> position_;
  u32 used_;
};

/// Makes new barriers visible to TMA and to the whole cluster.
GEMMSMITH_DEVICE void fence_new_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// It also waits for the cluster's blocks to have done the same.
template <bool has_peers>
GEMMSMITH_DEVICE void publish_barriers() {
  fence_new_barriers();
  if constexpr (has_peers) {
    asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
  }
  __syncthreads();
}

}  // namespace gemmsmith::device
