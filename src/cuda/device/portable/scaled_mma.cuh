#pragma once

// The `mma.sync` of sm_120 that applies scales of blocks. Under emulation the model has a function of the same name.

#ifndef GEMMSMITH_MODEL

#include "cuda/device/blackwell/operations.hpp"

namespace gemmsmith::device {

#define GEMMSMITH_MMA(shape, kind, types)                            \
  asm("mma.sync.aligned." shape ".row.col.kind::" kind ".f32." types \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "              \
      "{%0, %1, %2, %3}, %10, {%12, 0}, %11, {%12, 0};"              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales), "n"(byte))
#define GEMMSMITH_MMA_OF_FP8(types) GEMMSMITH_MMA("m16n8k32", "mxf8f6f4.block_scale.scale_vec::1X", types ".f32.ue8m0")

/// `byte` is both `byte-id`s, and both `thread-id`s are 0. In `mxf8f6f4` an operand is e4m3 unless its flag says e5m2.
template <MmaKind kind, bool a_is_e5m2, bool b_is_e5m2, int byte>
GEMMSMITH_DEVICE void scaled_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 a_scales, u32 b_scales) {
  if constexpr (kind == MmaKind::mxf4) {
    GEMMSMITH_MMA("m16n8k64", "mxf4.block_scale.scale_vec::2X", "e2m1.e2m1.f32.ue8m0");
  } else if constexpr (kind == MmaKind::mxf4nvf4) {
    GEMMSMITH_MMA("m16n8k64", "mxf4nvf4.block_scale.scale_vec::4X", "e2m1.e2m1.f32.ue4m3");
  } else if constexpr (a_is_e5m2) {
    if constexpr (b_is_e5m2) GEMMSMITH_MMA_OF_FP8("e5m2.e5m2");
    if constexpr (!b_is_e5m2) GEMMSMITH_MMA_OF_FP8("e5m2.e4m3");
  } else {
    if constexpr (b_is_e5m2) GEMMSMITH_MMA_OF_FP8("e4m3.e5m2");
    if constexpr (!b_is_e5m2) GEMMSMITH_MMA_OF_FP8("e4m3.e4m3");
  }
}

#undef GEMMSMITH_MMA_OF_FP8
#undef GEMMSMITH_MMA

}  // namespace gemmsmith::device

#endif
