#pragma once

// What kernels that multiply by wgmma share. The instruction itself is generated: see `Skeleton`.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// A group gives up registers, or waits for those that others give up.
template <int count>
GEMMSMITH_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
GEMMSMITH_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

/// The high word of the descriptor of an operand whose lines have `swizzle` bytes.
GEMMSMITH_SHARED u64 descriptor_top(u32 swizzle) {
  return u64{8 * swizzle / 16} << 32 | u64{swizzle == 128 ? 1U : swizzle == 64 ? 2U : 3U} << 62;
}

/// Keeps the compiler from moving readers of a sum above the wait for it.
GEMMSMITH_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
GEMMSMITH_DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
GEMMSMITH_DEVICE void pin(u32& word) { asm volatile("" : "+r"(word)::"memory"); }
template <class T, int size>
GEMMSMITH_DEVICE void pin(T (&sums)[size]) {
#pragma unroll
  for (T& sum : sums) pin(sum);
}

/// A group of wgmmas starts with the first of these, and ends with the second.
GEMMSMITH_DEVICE void fence_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GEMMSMITH_DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until only the newest `pending` groups still run.
template <int pending>
GEMMSMITH_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// The branch is never taken, but it ends the basic block. Within one, ptxas 13.0 may merge two conversions of sums
/// into one instruction that it no longer orders after the wait, with no warning.
GEMMSMITH_DEVICE void wait_for_all_wgmmas() {
  asm volatile(
      "{.reg .pred p; .reg .b32 bytes;\n"
      "again: wgmma.wait_group.sync.aligned 0;\n"
      "mov.u32 bytes, %dynamic_smem_size; setp.eq.u32 p, bytes, 0; @p bra.uni again;}" ::
          : "memory");
}

}  // namespace gemmsmith::device
