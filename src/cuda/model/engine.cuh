#pragma once

// The hooks around a kernel, and the engine: it does the queued operations one by one until the kernel has left.

#include "cuda/model/execute.cuh"

namespace gemmsmith::device::model {

GEMMSMITH_DEVICE void check_exit() {
  volatile Records& records = own_block().records;
  const volatile Pipe& pipe = serving_block().records.pipe;
  records.has_left = 1;
  __threadfence();
  require(pipe.finished == pipe.issued, "exit with an mma, cp or commit pending");
  require(records.allocated_units == 0, "exit with tensor memory still allocated");
  require(records.cancel_requests == 0 || records.was_refused != 0,
          "not modelled: exit before a try_cancel has failed");
}

/// Waits for operation `number`, and returns false if the kernel leaves first. Its time limit also ends a kernel that
/// hangs on a barrier of its own.
GEMMSMITH_DEVICE bool await_work(u32 number) {
  const volatile Pipe& pipe = own_block().records.pipe;
  u32 progress = 0;
  for (Patience patience; anchor().threads_gone != kernel_threads;) {
    if (pipe.ready >= number) {
      __threadfence();
      return true;
    }
    if (const u32 finished = serving_block().records.pipe.finished; finished != progress) {
      progress = finished;
      patience = Patience();
    }
    patience.pause("timed out: the kernel neither commits work nor exits");
  }
  check_exit();
  return false;
}

GEMMSMITH_DEVICE void finish(const Operation& operation, u32 number) {
  volatile Pipe& pipe = own_block().records.pipe;
  const bool is_commit = operation.type == Operation::Type::commit, has_peer = operation.blocks == 2;
  const Barrier barrier = {shared_address(operation.to)};
  // The issuer may overwrite the operation once it is finished.
  __threadfence();
  pipe.finished = number;
  if (!is_commit) return;
  pipe.committed = number;
  __threadfence();
  // The peer is first, since this block's threads might otherwise let it exit before the arrival.
  if (has_peer) {
    barrier.arrive_in(1);
    __threadfence();
  }
  barrier.arrive();
}

GEMMSMITH_OUT_OF_LINE void run_engine() {
  const bool leads = engine_thread() == 0;
#pragma unroll 1
  for (u32 number = 1; any_at_barrier<engine_threads>(engine_start_barrier, leads && await_work(number)); ++number) {
    const Operation& operation = own_block().queue[number % queue_size];
    if (operation.type != Operation::Type::commit) execute(operation);
    meet_at_barrier<engine_end_barrier, engine_threads>();
    if (leads) finish(operation, number);
  }
}

/// All threads call this first. It returns true to those of the engine, once they are done.
GEMMSMITH_DEVICE bool enter(const Geometry& geometry) {
  wait_for_earlier_kernels();
  require(blockDim.x == kernel_threads + engine_threads && cluster_blocks() <= 2 &&
              dynamic_shared_bytes() >= shared_bytes && geometry.splits.sums != nullptr,
          "the launch lacks the model's threads or memory, or has clusters of more than two");
  u8* const memory = static_cast<u8*>(geometry.splits.sums) + u64{blockIdx.x - own_rank()} * bytes_per_block;
  Block& block = *reinterpret_cast<Block*>(memory + own_rank() * bytes_per_block);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < sizeof(Records) / 4; i += blockDim.x) {
    reinterpret_cast<volatile u32*>(&block.records)[i] = 0;
  }
  if (threadIdx.x == 0) const_cast<Anchor&>(anchor()) = {memory, geometry.splits.arrivals, geometry.order.count, 0, 0};
  __threadfence();
  __syncthreads();
  if (cluster_blocks() == 2) meet_cluster();
  if (threadIdx.x < kernel_threads) return false;
  run_engine();
  return true;
}

/// Each of the kernel's threads calls this last.
GEMMSMITH_DEVICE void leave() {
  __threadfence_block();
  atomicAdd(for_atomic(anchor().threads_gone), 1);
}

GEMMSMITH_OUT_OF_LINE void sync_kernel_cluster() {
  meet_at_barrier<kernel_barrier, kernel_threads>();
  if (threadIdx.x == 0 && cluster_blocks() == 2) {
    meet_peer(own_block().records.of_cluster, peer_block().records.of_cluster, 0,
              "timed out: the peer does not come to sync_cluster");
  }
  meet_at_barrier<kernel_barrier, kernel_threads>();
}

}  // namespace gemmsmith::device::model
