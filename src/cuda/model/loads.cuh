#pragma once

// Loads from tensor memory, and the fences that order them against another thread's `mma` and `cp`. The model does not
// see the kernel's barriers. So a fence counts for all that has happened by its time, whether it was awaited or not.

#include "cuda/model/allocation.cuh"

namespace gemmsmith::device::model {

/// Until its wait, a load's words are NaNs: the first has the load's cell in its low half, and the others are this.
constexpr u32 awaited_word = 0xFFDA5EED;

/// Returns that first word.
GEMMSMITH_OUT_OF_LINE u32 start_load(u32 from) {
  const Cell cell = cell_at(from);
  volatile Records& records = own_block().records;
  volatile Pipe& pipe = serving_block().records.pipe;
  require(is_same_in_warp(from), "the threads of a warp differ in a load's address");
  require(may_load(threadIdx.x / warp_size, cell.lane), "a load's lanes are not a half of its warp's quarter");
  require(is_allocated(records.allocated_units, cell.column, load_columns), "a load is outside the allocation");
  const u32 written = pipe.written[cell.column + thread_in_warp() % load_columns];
  if (written > records.seen[threadIdx.x]) {
    fail(written > pipe.committed ? "a load of columns with an mma or cp pending"
                                  : "a load lacks a fence::after_thread_sync after the commit's arrival");
  }
  if (thread_in_warp() == 0) {
    const u64 pieces = filled(cell.column, load_columns, piece_columns);
    atomicOr(for_atomic(pipe.loading[warp_name()]), pieces);
    atomicOr(for_atomic(pipe.unfenced[warp_name()]), pieces);
  }
  __syncwarp();
  return (awaited_word & 0xFFFF0000) | (cell.column * memory_lanes + cell.lane);
}

/// Words that await no load stay as they are.
GEMMSMITH_DEVICE void fetch(const Block& block, u32 (&words)[8]) {
  if (words[7] != awaited_word) return;
  const Cell own = loaded_cell(thread_in_warp(), 0);
  const volatile u32* cells = &block.cells[0][0] + (words[0] & 0xFFFF) + own.column * memory_lanes + own.lane;
#pragma unroll
  for (u32 i = 0; i < 8; ++i) words[i] = cells[loaded_cell(0, i).column * memory_lanes + loaded_cell(0, i).lane];
}

GEMMSMITH_OUT_OF_LINE void end_loads() {
  __syncwarp();
  if (thread_in_warp() == 0) serving_block().records.pipe.loading[warp_name()] = 0;
  __threadfence();
  __syncwarp();
}

/// Loads are a whole warp's, so any of its threads can release them.
GEMMSMITH_OUT_OF_LINE void fence_before() {
  const u32 threads = __activemask();
  if (is_first_of(threads)) {
    volatile Pipe& pipe = serving_block().records.pipe;
    const u64 loading = pipe.loading[warp_name()], waited = pipe.unfenced[warp_name()] & ~loading;
    if (waited != 0) {
      atomicOr(for_atomic(pipe.released), waited);
      __threadfence();
      pipe.unfenced[warp_name()] = loading;
    }
    __threadfence();
  }
  __syncwarp(threads);
}

GEMMSMITH_OUT_OF_LINE void fence_after() {
  volatile Pipe& pipe = serving_block().records.pipe;
  const u32 issuer = pipe.issuer;
  own_block().records.seen[threadIdx.x] = pipe.committed;
  if (issuer == thread_name() || (issuer == 0 && pipe.released != 0)) pipe.released = 0;
}

/// The issuer calls this before it writes columns. Its own warp's loads need a wait but no fences.
GEMMSMITH_DEVICE void check_against_loads(const volatile Pipe& pipe, u32 column, u32 count) {
  const u64 pieces = touched(column, count, piece_columns);
  u64 loading = 0, unfenced = 0;
#pragma unroll 4
  for (u32 warp = 0; warp < 2 * kernel_warps; ++warp) {
    const u64 theirs = pipe.unfenced[warp];
    loading |= pipe.loading[warp];
    unfenced |= warp == warp_name() ? 0 : theirs;
  }
  require((loading & pieces) == 0, "an mma or cp into columns whose loads have not been waited for");
  require((unfenced & pieces) == 0, "an mma or cp into columns whose loads lack a fence::before_thread_sync");
  require((pipe.released & pieces) == 0, "an mma or cp lacks a fence::after_thread_sync after its columns' loads");
}

}  // namespace gemmsmith::device::model
