#pragma once

// The allocation of tensor memory. A whole warp calls each of these.

#include "cuda/model/state.cuh"

namespace gemmsmith::device::model {

/// A NaN that is also far from any true sum of integers.
constexpr u32 fresh_cell = nan_word;

GEMMSMITH_DEVICE bool is_same_in_warp(u32 value) { return __all_sync(~0U, value == __shfl_sync(~0U, value, 0)); }

enum class Collective : u8 { alloc, relinquish, dealloc };

/// The ISA lets the first warp of a pair wait for the second, so here it always does.
GEMMSMITH_DEVICE void agree_with_peer(u32 blocks, Collective step, u32 column = 0, u32 count = 0) {
  if (blocks == 1) return;
  const u32 offer = static_cast<u32>(step) << 24 | column << 12 | count;
  const u32 answer = meet_peer(own_block().records.of_allocation, peer_block().records.of_allocation, offer,
                               "timed out: the peer does not join an alloc, relinquish or dealloc");
  require(answer == offer, "the blocks of a pair differ in an alloc, relinquish or dealloc");
}

GEMMSMITH_OUT_OF_LINE void allocate(u32 blocks, u32 result, u32 count) {
  require(is_same_in_warp(count), "the threads of a warp differ in an alloc");
  require(is_allocation_size(count), "an allocation must be a power of two from 32 to 512 columns");
  require(is_own_shared(result, 4, 4), "alloc's result is misaligned or outside the block's shared memory");
  Block& block = own_block();
  volatile Records& records = block.records;
  require(records.has_relinquished == 0, "alloc after relinquish_alloc_permit");
  require(records.last_allocation == 0 || count <= records.last_allocation, "an allocation exceeds an earlier one");
  const u32 column = free_columns(records.allocated_units, count);
  require(column != memory_columns, "not modelled: an alloc that must wait for free columns");
#pragma unroll 1
  for (u32 i = column; i < column + count; ++i) {
    reinterpret_cast<uint4*>(block.cells[i])[thread_in_warp()] = {fresh_cell, fresh_cell, fresh_cell, fresh_cell};
  }
  __threadfence();
  __syncwarp();
  if (thread_in_warp() == 0) {
    use_group(blocks);
    const u32 units = touched(column, count, unit_columns);
    const u32 before = atomicOr(for_atomic(records.allocated_units), units);
    require((before & units) == 0, "not modelled: two warps allocate at once");
    records.allocations[column / unit_columns] = count;
    records.last_allocation = count;
    __threadfence();
    agree_with_peer(blocks, Collective::alloc, column, count);
    shared_object<volatile u32>(result) = column;
  }
  __syncwarp();
}

GEMMSMITH_OUT_OF_LINE void relinquish(u32 blocks) {
  __syncwarp();
  if (thread_in_warp() == 0) {
    use_group(blocks);
    own_block().records.has_relinquished = 1;
    agree_with_peer(blocks, Collective::relinquish);
  }
  __syncwarp();
}

GEMMSMITH_OUT_OF_LINE void deallocate(u32 blocks, u32 column, u32 count) {
  require(is_same_in_warp(column ^ count << 16), "the threads of a warp differ in a dealloc");
  use_group(blocks);
  volatile Records& records = own_block().records;
  const bool is_unit = column < memory_columns && column % unit_columns == 0;
  require(is_unit && count != 0 && records.allocations[column / unit_columns] == count,
          "dealloc does not match an allocation");
  volatile Pipe& pipe = serving_block().records.pipe;
  const u32 committed = pipe.committed;
#pragma unroll 1
  for (u32 i = column + thread_in_warp(); i < column + count; i += warp_size) {
    require(pipe.written[i] <= committed, "dealloc with an mma or cp pending");
  }
  const u64 loading = thread_in_warp() < 2 * kernel_warps ? pipe.loading[thread_in_warp()] : 0;
  require((loading & touched(column, count, piece_columns)) == 0, "dealloc with a load pending");
  __syncwarp();
  if (thread_in_warp() == 0) {
    records.allocations[column / unit_columns] = 0;
    atomicAnd(for_atomic(records.allocated_units), ~static_cast<u32>(touched(column, count, unit_columns)));
    __threadfence();
    agree_with_peer(blocks, Collective::dealloc, column, count);
  }
  __syncwarp();
}

}  // namespace gemmsmith::device::model
