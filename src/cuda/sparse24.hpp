#pragma once

#include "cuda/codegen/source.hpp"
#include "cuda/device/sparse24/jobs.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cuda {

KernelSource sparse24_source(DType dtype);

/// Runs a step that has jobs. For a check it waits, and returns the first fault.
device::u64 run_sparse24(device::Sparse24Parameters parameters, DType dtype, int gpu, Stream stream);

}  // namespace gemmsmith::cuda
