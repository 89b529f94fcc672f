#pragma once

// The `check_offsets` kernel, which is one block. It copies a call's offsets for the call's other kernels to read. Bad
// offsets become zeros, which makes every group empty, and the first bad one is reported to the host.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/offsets/rules.hpp"

namespace gemmsmith::device {

GEMMSMITH_DEVICE i64 given_offset(const Indices& offsets, u32 index) {
  const Index loaded = Index::load(offsets, index);
  return offsets.wide != 0 ? joined_words(loaded.low, loaded.high) : static_cast<int>(loaded.low);
}

GEMMSMITH_DEVICE BadOffset check_offset(const CheckOffsetsParameters& parameters, u32 index) {
  return parameters.rules.check(index, given_offset(parameters.offsets, max(index, 1U) - 1),
                                given_offset(parameters.offsets, index));
}

template <class Config>
GEMMSMITH_DEVICE void check_offsets_kernel(const CheckOffsetsParameters& parameters) {
  const u32 count = parameters.offsets.limit;
  __shared__ u32 first_bad;
  if (threadIdx.x == 0) first_bad = count;
  __syncthreads();
  await_previous_kernel();
  for (u32 index = threadIdx.x; index < count; index += check_offsets_threads) {
    const BadOffset offset = check_offset(parameters, index);
    if (offset.rule != BadOffset::Rule::none) atomicMin(&first_bad, index);
    parameters.checked[index] = offset.value;
  }
  __syncthreads();
  if (first_bad == count) return;
  for (u32 index = threadIdx.x; index < count; index += check_offsets_threads) parameters.checked[index] = 0;
  if (threadIdx.x != 0) return;
  const BadOffset bad = check_offset(parameters, first_bad);
  u64 words[2];
  memcpy(words, &bad, sizeof bad);
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(parameters.report), "l"(words[0]), "l"(words[1])
               : "memory");
}

}  // namespace gemmsmith::device
