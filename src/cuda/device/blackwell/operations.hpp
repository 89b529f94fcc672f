#pragma once

// The variants of Blackwell's instructions, by the names that PTX gives them.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// The last three have scales: one e8m0 for each 32 k, but in `mxf4nvf4` one e4m3 for each 16.
enum class MmaKind : u8 { f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };

GEMMSMITH_SHARED bool has_scales(MmaKind kind) { return kind >= MmaKind::mxf8f6f4; }

/// How many a row has for the 32 bytes of one instruction. So it is also the number of words of them in a k step.
GEMMSMITH_SHARED u32 scales_per_slice(MmaKind kind) {
  return kind == MmaKind::mxf4nvf4 ? 4 : kind == MmaKind::mxf4 ? 2 : kind == MmaKind::mxf8f6f4 ? 1 : 0;
}

}  // namespace gemmsmith::device
