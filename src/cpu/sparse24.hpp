#pragma once

#include <cstdint>

#include "cpu/block.hpp"
#include "cuda/device/sparse24/jobs.hpp"

namespace gemmsmith::cpu {

/// Some lines of a sparse operand, each as a row.
struct SparseLines {
  /// Both have all of those lines' k.
  Block kept;
  Block records;
  Range ks;
  /// Whether the operand has them as its columns.
  bool are_columns = false;

  /// Writes their values at `ks`, zeros included, to rows that are `stride` apart.
  void load(float* to, std::int64_t stride) const;
};

/// Runs a step of a conversion, and returns the first fault.
device::u64 run_sparse24(const device::Sparse24Parameters& parameters, DType dtype);

}  // namespace gemmsmith::cpu
