#pragma once

// A block's dynamic shared memory, whose addresses are 32-bit integers, and what else all tiled kernels need.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

extern __shared__ __align__(1024) u8 shared_memory[];

GEMMSMITH_DEVICE u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared_memory) + offset; }

template <class T>
GEMMSMITH_DEVICE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

/// The same, given an address.
template <class T>
GEMMSMITH_DEVICE T& shared_object(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

GEMMSMITH_DEVICE u32 thread_in_warp() { return threadIdx.x % warp_size; }

/// The shuffle tells the compiler that all threads agree, so what follows from it stays in uniform registers.
GEMMSMITH_DEVICE u32 warp_in_block() { return __shfl_sync(~0U, threadIdx.x / warp_size, 0); }

/// Keeps ptxas from moving instructions across this place of a loop, by a branch that is never taken: `step` never
/// equals `~place`. The `pmevent` keeps ptxas from removing the branch.
GEMMSMITH_DEVICE void end_basic_block(u32 step, u32 place) {
  asm volatile("{.reg .pred p; again: pmevent 0; setp.eq.u32 p, %0, %1; @p bra.uni again;}" ::"r"(step), "r"(~place)
               : "memory");
}

/// Starts a copy of 4 or 8 bytes into shared memory, or of zeros.
template <class Word>
GEMMSMITH_DEVICE void copy_word(u32 offset, const Word* from, bool exists = true) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(
                   shared_address(offset)),
               "l"(from), "r"(u32{exists}), "n"(sizeof(Word))
               : "memory");
}

/// Likewise 16 bytes, to a shared address.
GEMMSMITH_DEVICE void copy_packet(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"(u32{exists})
               : "memory");
}

/// Waits until `threads` have come to the block's barrier `number`, and tells whether any of them votes yes.
template <u32 threads>
GEMMSMITH_DEVICE bool any_at_barrier(u32 number, bool yes) {
  u32 vote = yes ? 1 : 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(vote)
               : "r"(number), "n"(threads)
               : "memory");
  return vote != 0;
}

}  // namespace gemmsmith::device
