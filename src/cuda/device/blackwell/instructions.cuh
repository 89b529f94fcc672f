#pragma once

// The instructions that sm_100 adds, each as one function. `blocks` is PTX's `cta_group`, and addresses of shared
// memory are those of the caller's own block. Under emulation the model has functions of the same names.

#ifndef GEMMSMITH_MODEL

#include "cuda/device/blackwell/operations.hpp"
#include "cuda/device/common/barriers.cuh"
#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device::tcgen05 {

/// `barrier.sync`, and `barrier.cluster` with release and acquire, for all of the kernel's threads.
GEMMSMITH_DEVICE void sync_block() { __syncthreads(); }
GEMMSMITH_DEVICE void sync_cluster() { meet_cluster(); }

/// A whole warp of each block calls these three. The address of the columns is written to `result`.
template <int blocks>
GEMMSMITH_DEVICE void alloc(u32 result, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result), "r"(columns),
               "n"(blocks)
               : "memory");
}
template <int blocks>
GEMMSMITH_DEVICE void relinquish_alloc_permit() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(blocks) : "memory");
}
template <int blocks>
GEMMSMITH_DEVICE void dealloc(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns), "n"(blocks)
               : "memory");
}

GEMMSMITH_DEVICE void fence_before_thread_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
GEMMSMITH_DEVICE void fence_after_thread_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

#define GEMMSMITH_MMA(kind, scales)                                                                        \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::%7.kind::" kind                \
               " [%0], %1, %2, %3, " scales "p;}" ::"r"(d),                                                \
               "l"(a), "l"(b), "r"(instruction), "r"(u32{adds}), "r"(a_scales), "r"(b_scales), "n"(blocks) \
               : "memory")

// PTX has these sizes for sm_103 only under the names that came with CUDA 12.9.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209
#define GEMMSMITH_SCALES(block, vector) ".block_scale.block" block
#else
#define GEMMSMITH_SCALES(block, vector) ".block_scale.scale_vec::" vector
#endif

/// One thread calls this. `a`, `b` and `instruction` are descriptors, and the others addresses in tensor memory.
template <int blocks, MmaKind kind>
GEMMSMITH_DEVICE void mma(u32 d, u64 a, u64 b, u32 instruction, bool adds, u32 a_scales = 0, u32 b_scales = 0) {
  if constexpr (kind == MmaKind::f16) GEMMSMITH_MMA("f16", "");
  if constexpr (kind == MmaKind::tf32) GEMMSMITH_MMA("tf32", "");
  if constexpr (kind == MmaKind::f8f6f4) GEMMSMITH_MMA("f8f6f4", "");
  if constexpr (kind == MmaKind::i8) GEMMSMITH_MMA("i8", "");
  if constexpr (kind == MmaKind::mxf8f6f4) GEMMSMITH_MMA("mxf8f6f4" GEMMSMITH_SCALES("32", "1X"), "[%5], [%6], ");
  if constexpr (kind == MmaKind::mxf4) GEMMSMITH_MMA("mxf4" GEMMSMITH_SCALES("32", "2X"), "[%5], [%6], ");
  if constexpr (kind == MmaKind::mxf4nvf4) GEMMSMITH_MMA("mxf4nvf4" GEMMSMITH_SCALES("16", "4X"), "[%5], [%6], ");
}

#undef GEMMSMITH_SCALES
#undef GEMMSMITH_MMA

/// One thread calls this, to copy from the shared memory that `source` describes.
template <int blocks>
GEMMSMITH_DEVICE void cp_32x128b_warpx4(u32 to, u64 source) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(source), "n"(blocks) : "memory");
}

/// Has `barrier` get one arrival when the thread's `mma` and `cp` so far have ended: in both blocks, if there are two.
template <int blocks>
GEMMSMITH_DEVICE void commit(u32 barrier) {
  if constexpr (blocks == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
            barrier),
        "h"(u16{3})
        : "memory");
  }
}

/// A whole warp calls this: `tcgen05.ld.16x256b.x2`. The words mean nothing before `wait_ld` has been given them.
GEMMSMITH_DEVICE void ld_16x256b_x2(u32 from, u32 (&words)[8]) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]), "=r"(words[4]), "=r"(words[5]),
                 "=r"(words[6]), "=r"(words[7])
               : "r"(from)
               : "memory");
}

/// `tcgen05.wait::ld`. `words` are the results of all the thread's loads since its last wait, in their order.
template <int count>
GEMMSMITH_DEVICE void wait_ld(u32 (&words)[count][8]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < count * 8; ++i) asm volatile("" : "+r"(words[i / 8][i % 8])::"memory");
}

/// `cp.async.bulk.tensor.2d.tile::gather4`, of a map whose box is one row of 128 bytes.
GEMMSMITH_DEVICE void gather4(u32 to, const TensorMap* map, int column, const int (&rows)[4], u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(map), "r"(column), "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(barrier)
      : "memory");
}

/// `clusterlaunchcontrol.try_cancel`, whose 16 bytes go to this block alone.
GEMMSMITH_DEVICE void try_cancel(u32 response, u32 barrier) {
  asm volatile(
      "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%0], [%1];" ::"r"(response),
      "r"(barrier)
      : "memory");
}

/// `clusterlaunchcontrol.query_cancel`: the index of the cancelled cluster's first block, or ~0 if none was.
GEMMSMITH_DEVICE u32 query_cancel(uint4 response) {
  u32 block = ~0U;
  asm volatile(
      "{.reg .pred p; .reg .b128 response; mov.b128 response, {%1, %2};\n"
      "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, response;\n"
      "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, response;}"
      : "+r"(block)
      : "l"(u64{response.y} << 32 | response.x), "l"(u64{response.w} << 32 | response.z));
  return block;
}

}  // namespace gemmsmith::device::tcgen05

#endif
