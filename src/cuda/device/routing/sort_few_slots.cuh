#pragma once

// The `sort_few_slots` kernel, for when only latency counts. A slot's row and an expert's offset are each the number of
// slots that sort before it, so a thread finds one of them by counting. Every warp reads all the ids at once, and none
// waits for another.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/routing/sort_slots.cuh"

namespace gemmsmith::device {

/// The compiler would shift each bit down before it tests it, which doubles the instructions.
GEMMSMITH_DEVICE u32 lanes_with_any(u32 value, u32 bits) {
  u32 lanes;
  asm volatile("{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0; vote.sync.ballot.b32 %0, p, -1; }"
               : "=r"(lanes)
               : "r"(value), "r"(bits));
  return lanes;
}

/// The lanes whose `expert` is less than this lane's `bound`, and those of `ties` whose is equal.
template <int bits>
GEMMSMITH_DEVICE u32 lanes_before(u32 expert, u32 bound, u32 ties) {
  u32 before = ties;
#pragma unroll
  for (int bit = 0; bit < bits; ++bit) {
    const u32 clear = ~lanes_with_any(expert, 1U << bit);
    const u32 bound_is_set = static_cast<int>(bound << (31 - bit)) >> 31;
    before = (before & clear) | (bound_is_set & (before | clear));
  }
  return before;
}

template <class Config>
GEMMSMITH_DEVICE void sort_few_slots_kernel(const SortParameters& parameters) {
  static_assert(requires { has<typename Config::Index>(Config::nested, Config::expert_bits); });
  using Index = typename Config::Index;
  constexpr u32 runs = few_slots / warp_size;
  release_next_kernel();
  const u32 count = parameters.slot_count, experts = parameters.experts;
  const u32 job = blockIdx.x * few_slots_threads + threadIdx.x;
  const bool has_slot = job < count;
  const u32 token = job / max(parameters.top_k, 1U);
  // A run of slots for the warp at a time, and last the thread's own.
  const auto slot_of = [&](u32 run) { return run < runs ? run * warp_size + threadIdx.x % warp_size : job; };
  const Index* sources[runs + 1];
#pragma unroll
  for (u32 run = 0; run <= runs; ++run) {
    sources[run] = line_of<Config, Index>(parameters.ids, slot_of(run));
    if (slot_of(run) < count) prepare_access(sources[run]);
  }
  if (has_slot) prepare_access(line_of<Config, int>(parameters.tokens, token));

  await_previous_kernel();
  Index ids[runs + 1];
#pragma unroll
  for (u32 run = 0; run <= runs; ++run) ids[run] = slot_of(run) < count ? *sources[run] : -1;
  const u32 expert = has_slot ? sorted_as(ids[runs], experts) : job - count;
  u32 row = 0;
#pragma unroll
  for (u32 run = 0; run < runs; ++run) {
    if (run * warp_size >= count) break;
    const u32 earlier = !has_slot || run > job / warp_size ? 0
                        : run < job / warp_size            ? ~0U
                                                           : (1U << job % warp_size) - 1;
    row += __popc(lanes_before<Config::expert_bits>(sorted_as(ids[run], experts), expert, earlier));
  }

  if (has_slot) {
    store_slot<Config>(parameters, job, token, row, expert < experts);
  } else if (expert <= experts) {
    *line_of<Config, int>(parameters.offsets, expert) = static_cast<int>(row);
  }
}

}  // namespace gemmsmith::device
