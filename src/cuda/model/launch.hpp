#pragma once

// What the host must give a kernel that runs on the model of Blackwell.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device::model {

/// A block has the kernel's threads, and after them those of the engine that does the asynchronous work.
constexpr u32 kernel_threads = 384;
constexpr u32 engine_threads = 128;

/// Of global memory at `splits.sums`, which holds a block's tensor memory and its records.
constexpr u32 bytes_per_block = 276 * 1024;

/// The end of the dynamic shared memory, which the kernel leaves alone.
constexpr u32 shared_bytes = 64;

}  // namespace gemmsmith::device::model
