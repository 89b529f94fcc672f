#pragma once

// The `sparse24` kernel, whose threads share out the jobs of one step.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/sparse24/jobs.hpp"

namespace gemmsmith::device {

template <class Config>
GEMMSMITH_DEVICE void sparse24_kernel(const Sparse24Parameters& parameters) {
  static_assert(requires { typename Config::Bits; });
  await_previous_kernel();
  const u64 jobs = parameters.jobs(), threads = u64{gridDim.x} * sparse24_threads;
  u64 first_fault = no_fault;
  for (u64 job = u64{blockIdx.x} * sparse24_threads + threadIdx.x; job < jobs; job += threads) {
    const u64 fault = run_sparse24_job<typename Config::Bits>(parameters, job);
    if (fault < first_fault) first_fault = fault;
  }
  if (first_fault != no_fault) atomicMin(parameters.first_fault, first_fault);
}

}  // namespace gemmsmith::device
