#pragma once

// The `put` kernel, which writes one element in each row of a matrix. A thread takes a row.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/routing/parameters.hpp"

namespace gemmsmith::device {

template <class Config>
GEMMSMITH_DEVICE void put_kernel(const PutParameters& parameters) {
  await_previous_kernel();
  const u32 row = blockIdx.x * put_threads + threadIdx.x;
  if (row >= parameters.rows) return;
  const u32 column = parameters.columns[row];
  if (column < parameters.width) parameters.out[row * parameters.row_stride + column] = parameters.values[row];
}

}  // namespace gemmsmith::device
