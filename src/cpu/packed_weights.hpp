#pragma once

// Decodes a block of B straight into the layout that oneDNN's kernels read, so that the library copies nothing.

#include "cpu/stored_weights.hpp"

namespace gemmsmith::cpu {

/// Writes the weights times their scales as float32 or bfloat16. For that their values must fit it, and any scales be
/// MX. False if `read_weights` is, as for scales so small that bfloat16 instructions would flush what they give.
bool write_slabs(const StoredWeights& weights, DType dtype, const Slabs& slabs);

/// The block as packed weights of `dtype`, in `scratch`. Null for bfloat16 if scales make a value too small.
const void* pack_weights(const OperandBlock& b, DType dtype, Scratch& scratch);

}  // namespace gemmsmith::cpu
