#pragma once

// The variants of Blackwell's instructions, by the names that PTX gives them.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// The last three have scales: one e8m0 for each 32 k, but in `mxf4nvf4` one e4m3 for each 16.
enum class MmaKind : u8 { f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };

GEMMSMITH_SHARED bool has_scales(MmaKind kind) { return kind >= MmaKind::mxf8f6f4; }

}  // namespace gemmsmith::device
