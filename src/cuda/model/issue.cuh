#pragma once

// Checks an `mma`, `cp` or `commit`, and queues it for the engine.

#include "cuda/model/loads.cuh"
#include "cuda/model/operands.cuh"

namespace gemmsmith::device::model {

GEMMSMITH_OUT_OF_LINE void check_columns(u32 blocks, u32 address, u32 count) {
  require(cell_at(address).lane == 0, "an address of an mma or cp is not in lane 0");
  const u32 peers = blocks == 2 ? peer_block().records.allocated_units : ~0U;
  require(is_allocated(own_block().records.allocated_units & peers, address, count),
          "an mma or cp is outside the allocation");
}

GEMMSMITH_DEVICE void check_operands(const Operation& operation) {
#pragma unroll 1
  for (u32 side = 0; side < sides_of(operation); ++side) {
    const auto [matrix, rows, bytes] = operand_of(operation, static_cast<Side>(side));
    forbid(matrix.fault(rows, bytes));
    const u32 first = first_described_address();
    require(matrix.start() >= first && matrix.unswizzled(rows - 1, bytes - 1) < first + kernel_shared_bytes(),
            "an operand is outside the kernel's shared memory");
  }
}

/// Returns how many columns it writes.
GEMMSMITH_DEVICE u32 check_mma(const Operation& operation) {
  forbid(operation.instruction.fault(operation.blocks));
  const u32 count = operation.instruction.n();
  if (has_scales(operation.instruction.kind)) {
#pragma unroll 1
    for (u32 side = 0; side < 2; ++side) {
      const u32 scales = side == 0 ? operation.a_scales : operation.b_scales;
      const u32 width = divide_up(side == 0 ? memory_lanes : count, quarter_lanes);
      check_columns(operation.blocks, scales, width);
      require(scales + width <= operation.to || scales >= operation.to + count, "an mma's scales overlap its sums");
    }
  }
  return count;
}

/// Work starts as late as it can: at the next commit, or when half a queue of it has gathered.
GEMMSMITH_OUT_OF_LINE void issue(Operation::Type type, u32 blocks, u32 to, u64 a = 0, u64 b = 0,
                                 Instruction instruction = {}, bool adds = false, u32 a_scales = 0, u32 b_scales = 0) {
  use_group(blocks);
  Block& server = serving_block();
  volatile Pipe& pipe = server.records.pipe;
  const u32 issuer = atomicCAS(for_atomic(pipe.issuer), 0, thread_name());
  require(issuer == 0 || issuer == thread_name(), "not modelled: a second thread issues mma, cp or commit");
  require(blocks == 1 || peer_block().records.has_left == 0, "an mma, cp or commit after the peer's exit");

  const u32 number = pipe.issued + 1;
  for (const Patience patience; number - pipe.finished > queue_size;) patience.pause("timed out: the queue is full");
  Operation& operation = server.queue[number % queue_size];
  operation = {type, static_cast<u8>(blocks), to, a, b, instruction, adds, a_scales, b_scales, 0};

  if (type == Operation::Type::commit) {
    check_barrier(to);
    operation.to = to - shared_address(0);
  } else {
    const u32 count = type == Operation::Type::mma ? check_mma(operation) : copy_columns;
    check_columns(blocks, to, count);
    check_operands(operation);
    check_against_loads(pipe, to, count);
    operation.fingerprint = fingerprint(operation, 0, 1);
#pragma unroll 4
    for (u32 i = 0; i < count; ++i) pipe.written[to + i] = number;
  }

  pipe.issued = number;
  __threadfence();
  if (type == Operation::Type::commit || number - pipe.ready == queue_size / 2) pipe.ready = number;
}

}  // namespace gemmsmith::device::model
