#pragma once

// The instructions that Hopper's TMA completes for the model: gathers, and requests to cancel a cluster.

#include "cuda/model/state.cuh"

namespace gemmsmith::device::model {

GEMMSMITH_OUT_OF_LINE void gather(u32 to, const TensorMap* map, int column, int4 rows, u32 barrier) {
  constexpr u32 row_bytes = 128;
  require(is_own_shared(to, 4 * row_bytes, row_bytes),
          "gather4's destination is misaligned or outside the block's shared memory");
  // The ISA does not say how other destinations are swizzled.
  require(to % (4 * row_bytes) == 0, "not modelled: gather4's destination is not a half of a swizzle pattern");
  check_barrier(barrier);
  load_box(to, map, column, rows.x, barrier);
  load_box(to + row_bytes, map, column, rows.y, barrier);
  load_box(to + 2 * row_bytes, map, column, rows.z, barrier);
  load_box(to + 3 * row_bytes, map, column, rows.w, barrier);
}

/// A response is opaque. Here its last word is the block, and the others tell it from any other 16 bytes.
GEMMSMITH_DEVICE uint4 response_for(u32 block) { return {0xC1C0FFEE, block * 0x9E3779B1, ~block, block}; }

GEMMSMITH_OUT_OF_LINE void request_cancel(u32 response, u32 barrier) {
  require(is_own_shared(response, 16, 16), "try_cancel's response is misaligned or outside the block's shared memory");
  check_barrier(barrier);
  Block& block = own_block();
  require(block.records.was_refused == 0 && peer_block().records.was_refused == 0, "try_cancel after a failure");
  const u32 launched = gridDim.x / cluster_blocks(), clusters = max(anchor().clusters, launched);
  // Each cluster is either cancelled or refused once, so the last request takes the counter back to 0.
  const u32 request = atomicInc(anchor().cancel_counter, clusters - 1), waiting = clusters - launched;
  if (request >= waiting) block.records.was_refused = 1;
  uint4& slot = block.responses[atomicAdd(for_atomic(block.records.cancel_requests), 1) % response_slots];
  slot = response_for(request < waiting ? (launched + cancelled_cluster(request, waiting)) * cluster_blocks() : ~0U);
  deliver(response, &slot, barrier);
}

GEMMSMITH_DEVICE u32 read_response(uint4 response) {
  const uint4 expected = response_for(response.w);
  require(response.x == expected.x && response.y == expected.y && response.z == expected.z,
          "query_cancel is given something other than a response");
  return response.w;
}

}  // namespace gemmsmith::device::model
