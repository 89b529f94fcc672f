#pragma once

// Which places of each 4 a sparse operand keeps. A stage has a record of 8 bytes for each line and each 64 k.

#include "cuda/device/common/parameters.hpp"
#include "cuda/device/common/shared.cuh"

namespace gemmsmith::device {

template <class Config, u32 lines>
struct StagePositions {
  static constexpr u32 records = Config::stage_depth / record_depth;
  u32 start;

  GEMMSMITH_DEVICE u32 offset(u32 record, u32 line) const { return start + (record * lines + line) * record_bytes; }

  /// What this thread gives an instruction that multiplies a slice of the 16 lines from `first` on, with selector 0.
  /// Any lines after the `last` take its positions, since they must have valid ones.
  GEMMSMITH_DEVICE u32 word(u32 first, u32 slice, u32 last = ~0U) const {
    const u32 line = first + thread_in_warp() / 4;
    const u32 odd = thread_in_warp() % 2;
    if constexpr (records > 1)
      return shared_at<u32>(offset(slice, min(line + 8 * odd, last)) + (thread_in_warp() & 2) * 2);
    const auto of = [&](u32 line) { return shared_at<u32>(offset(0, min(line, last)) + 4 * slice); };
    return __byte_perm(of(line), of(line + 8), odd != 0 ? 0x7632 : 0x5410);
  }
};

}  // namespace gemmsmith::device
