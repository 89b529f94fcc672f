#pragma once

// A model of the instructions that sm_100 adds, written from the PTX ISA, which runs on sm_90. It stops a kernel that
// breaks one of the ISA's rules. The kernel's body must lie between `model::enter` and `model::leave`.

#include "cuda/model/engine.cuh"
#include "cuda/model/issue.cuh"
#include "cuda/model/requests.cuh"

namespace gemmsmith::device::tcgen05 {

GEMMSMITH_DEVICE void sync_block() { model::meet_at_barrier<model::kernel_barrier, model::kernel_threads>(); }
GEMMSMITH_DEVICE void sync_cluster() { model::sync_kernel_cluster(); }

template <int blocks>
GEMMSMITH_DEVICE void alloc(u32 result, u32 columns) {
  model::allocate(blocks, result, columns);
}
template <int blocks>
GEMMSMITH_DEVICE void relinquish_alloc_permit() {
  model::relinquish(blocks);
}
template <int blocks>
GEMMSMITH_DEVICE void dealloc(u32 address, u32 columns) {
  model::deallocate(blocks, address, columns);
}

GEMMSMITH_DEVICE void fence_before_thread_sync() { model::fence_before(); }
GEMMSMITH_DEVICE void fence_after_thread_sync() { model::fence_after(); }

template <int blocks, MmaKind kind>
GEMMSMITH_DEVICE void mma(u32 d, u64 a, u64 b, u32 instruction, bool adds, u32 a_scales = 0, u32 b_scales = 0) {
  model::issue(model::Operation::Type::mma, blocks, d, a, b, {kind, instruction}, adds, a_scales, b_scales);
}

template <int blocks>
GEMMSMITH_DEVICE void cp_32x128b_warpx4(u32 to, u64 source) {
  model::issue(model::Operation::Type::cp, blocks, to, source);
}

template <int blocks>
GEMMSMITH_DEVICE void commit(u32 barrier) {
  model::issue(model::Operation::Type::commit, blocks, barrier);
}

GEMMSMITH_DEVICE void ld_16x256b_x2(u32 from, u32 (&words)[8]) {
  words[0] = model::start_load(from);
#pragma unroll
  for (int i = 1; i < 8; ++i) words[i] = model::awaited_word;
}

template <int count>
GEMMSMITH_DEVICE void wait_ld(u32 (&words)[count][8]) {
  const model::Block& block = model::own_block();
#pragma unroll
  for (int i = 0; i < count; ++i) model::fetch(block, words[i]);
  model::end_loads();
}

GEMMSMITH_DEVICE void gather4(u32 to, const TensorMap* map, int column, const int (&rows)[4], u32 barrier) {
  model::gather(to, map, column, {rows[0], rows[1], rows[2], rows[3]}, barrier);
}

GEMMSMITH_DEVICE void try_cancel(u32 response, u32 barrier) { model::request_cancel(response, barrier); }
GEMMSMITH_DEVICE u32 query_cancel(uint4 response) { return model::read_response(response); }

}  // namespace gemmsmith::device::tcgen05
