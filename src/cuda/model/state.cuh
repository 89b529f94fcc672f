#pragma once

// What the model keeps for each block, how its functions find that, and how they fail.

#include "cuda/model/hopper.cuh"
#include "cuda/model/launch.hpp"
#include "cuda/model/matrix.hpp"
#include "cuda/model/places.hpp"

#define GEMMSMITH_OUT_OF_LINE inline __device__ __noinline__

namespace gemmsmith::device::model {

constexpr u32 kernel_warps = kernel_threads / warp_size;
constexpr u32 kernel_barrier = 8, engine_start_barrier = 9, engine_end_barrier = 10;

/// `tcgen05.cp.32x128b` copies so many rows and columns.
constexpr u32 copy_rows = 32, copy_columns = 4;

struct Operation {
  enum class Type : u8 { mma, cp, commit };
  Type type;
  u8 blocks;
  /// A column of tensor memory, or the offset of a commit's barrier.
  u32 to;
  u64 a, b;
  Instruction instruction;
  bool adds;
  u32 a_scales, b_scales;
  u32 fingerprint;
};

constexpr u32 queue_size = 256;
/// Loads are tracked in pieces of this many columns.
constexpr u32 piece_columns = memory_columns / 64;

/// The order of the work on a block's tensor memory. With `cta_group::2`, the even block's pipe and engine serve both.
/// Operations are numbered from 1, so each count is also the number of the last one that it includes.
struct Pipe {
  /// The one thread that may issue, or 0 so far.
  u32 issuer;
  /// The issuer writes these. The engine may do the operations that are `ready`.
  u32 issued, ready;
  /// The last operation issued that writes each column.
  u32 written[memory_columns];
  /// The engine writes these, before a commit arrives.
  u32 finished, committed;

  /// Each warp's pieces, from a load until its wait, and until the `fence::before_thread_sync` after that.
  u64 loading[2 * kernel_warps], unfenced[2 * kernel_warps];
  /// Then they are here, until the issuer's `fence::after_thread_sync`.
  u64 released;
};

/// One block's side of a series of meetings with its peer.
struct Meetings {
  u32 count, offers[2];
};

/// They start as zeros.
struct Records {
  Pipe pipe;
  /// What `committed` was at each thread's last `fence::after_thread_sync`.
  u32 seen[kernel_threads];
  u32 allocated_units, last_allocation, has_relinquished;
  /// The size of the allocation that starts at each unit.
  u32 allocations[memory_columns / unit_columns];
  Meetings of_allocation, of_cluster;
  u32 cancel_requests, was_refused;
  u32 has_left;
};

constexpr u32 response_slots = 16;

struct Block {
  alignas(16) u32 cells[memory_columns][memory_lanes];
  Operation queue[queue_size];
  uint4 responses[response_slots];
  volatile Records records;
};
static_assert(sizeof(Block) <= bytes_per_block);

/// It lies at the end of the shared memory.
struct Anchor {
  /// The global memory of the cluster's first block.
  u8* memory;
  u32* cancel_counter;
  /// Of the grid that a real GPU would get.
  u32 clusters;
  /// The kernel's `cta_group`, or 0 so far.
  u32 group;
  u32 threads_gone;
};
static_assert(sizeof(Anchor) + alignof(Anchor) <= shared_bytes);

GEMMSMITH_DEVICE u32 kernel_shared_bytes() { return dynamic_shared_bytes() - shared_bytes; }

GEMMSMITH_DEVICE volatile Anchor& anchor() {
  return shared_at<Anchor>(divide_up(kernel_shared_bytes(), alignof(Anchor)) * alignof(Anchor));
}

GEMMSMITH_DEVICE Block& block_of(u32 rank) {
  return *reinterpret_cast<Block*>(anchor().memory + rank * bytes_per_block);
}
GEMMSMITH_DEVICE Block& own_block() { return block_of(own_rank()); }
/// In a cluster of one, the block itself.
GEMMSMITH_DEVICE Block& peer_block() { return block_of(cluster_blocks() - 1 - own_rank()); }
GEMMSMITH_DEVICE Block& serving_block() { return block_of(anchor().group == 2 ? 0 : own_rank()); }

/// The rank of the `index`-th of the blocks that an operation works on.
GEMMSMITH_DEVICE u32 rank_in_group(u32 blocks, u32 index) { return blocks == 2 ? index : own_rank(); }

/// Neither is shared by two threads or warps of a cluster, and the first is never 0.
GEMMSMITH_DEVICE u32 thread_name() { return own_rank() * kernel_threads + threadIdx.x + 1; }
GEMMSMITH_DEVICE u32 warp_name() { return own_rank() * kernel_warps + threadIdx.x / warp_size; }

template <class T>
GEMMSMITH_DEVICE T* for_atomic(volatile T& word) {
  return const_cast<T*>(&word);
}

GEMMSMITH_DEVICE bool is_first_of(u32 threads) { return thread_in_warp() == __ffs(threads) - 1; }

GEMMSMITH_OUT_OF_LINE void fail(const char* rule) {
  const u32 threads = __activemask();
  if (is_first_of(threads)) printf("gemmsmith model: %s (block %u, thread %u)\n", rule, blockIdx.x, threadIdx.x);
  __syncwarp(threads);
  __trap();
}

GEMMSMITH_DEVICE void require(bool holds, const char* rule) {
  if (!holds) fail(rule);
}

GEMMSMITH_DEVICE void forbid(const char* fault) { require(fault == nullptr, fault); }

/// The time limit of a spin. It is long, as other processes may have the GPU meanwhile.
class Patience {
 public:
  GEMMSMITH_DEVICE void pause(const char* complaint) const {
    __nanosleep(200);
    require(static_cast<i64>(nanoseconds() - start_) < 20'000'000'000, complaint);
  }

 private:
  u64 start_ = nanoseconds();
};

/// One thread of each block calls this, and gets the other's offer. Neither can be more than one meeting ahead.
GEMMSMITH_OUT_OF_LINE u32 meet_peer(volatile Meetings& own, volatile Meetings& peer, u32 offer, const char* complaint) {
  const u32 count = own.count + 1;
  own.offers[count % 2] = offer;
  __threadfence();
  own.count = count;
  for (const Patience patience; peer.count < count;) patience.pause(complaint);
  __threadfence();
  return peer.offers[count % 2];
}

GEMMSMITH_DEVICE void use_group(u32 blocks) {
  const u32 before = atomicExch(for_atomic(anchor().group), blocks);
  require(before == 0 || before == blocks, "a kernel uses both values of cta_group");
  require(blocks <= cluster_blocks(), "cta_group::2 needs a cluster of two blocks");
}

/// Whether these bytes are aligned, and in the kernel's part of this block's shared memory.
GEMMSMITH_DEVICE bool is_own_shared(u32 address, u32 bytes, u32 alignment) {
  const u32 offset = address - shared_address(0);
  return address % alignment == 0 && u64{offset} + bytes <= kernel_shared_bytes();
}

GEMMSMITH_DEVICE void check_barrier(u32 barrier) {
  require(is_own_shared(barrier, 8, 8), "an mbarrier is misaligned or outside the block's shared memory");
}

}  // namespace gemmsmith::device::model
