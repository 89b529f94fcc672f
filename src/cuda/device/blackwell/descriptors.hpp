#pragma once

// The words that describe operands and instructions to Blackwell's tensor cores, and where rows and scales lie.

#include "cuda/device/blackwell/operations.hpp"
#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

/// A block multiplies as many rows as tensor memory has lanes.
constexpr u32 tensor_lanes = 128, most_tensor_columns = 512;

/// The shared memory that the kernel needs beside its stages and what its epilogue has.
constexpr int blackwell_own_bytes = 80;

GEMMSMITH_SHARED u32 tensor_address(u32 lane, u32 column) { return lane << 16 | column; }

/// A warp reaches only its own quarter of the lanes. Two warps share a quarter, and this is where one's 16 rows start.
GEMMSMITH_SHARED u32 first_lane_of(u32 math_warp) {
  return math_warp % warps_per_group * warp_size + math_warp / warps_per_group * 16;
}

/// `swizzle` is 32, 64 or 128 bytes, or 0 for none.
GEMMSMITH_SHARED u64 shared_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, u32 swizzle) {
  const u64 mode = swizzle == 128 ? 2 : swizzle == 64 ? 4 : swizzle == 32 ? 6 : 0;
  constexpr u64 version = 1;
  return (address & 0x3FFFF) / 16 | leading_bytes / 16 << 16 | u64{stride_bytes / 16} << 32 | version << 46 |
         mode << 61;
}

/// One slice of an operand that lies as in `OperandTile`. Only 16-bit operands are other than K-major.
GEMMSMITH_SHARED u64 operand_descriptor(u32 address, bool k_major, u32 swizzle, u32 slice) {
  const u32 start = address + slice * (k_major ? slice_bytes : slice_depth * swizzle);
  return shared_descriptor(start, k_major ? 0 : stage_depth * swizzle, 8 * swizzle, swizzle);
}

/// An operand's type. Each kind of instruction numbers its own.
enum class MmaType : u8 { f16 = 0, bf16 = 1, tf32 = 2, e4m3 = 0, e5m2 = 1, s8 = 1, e2m1 = 1 };

struct MmaShape {
  MmaKind kind;
  MmaType a, b;
  u32 rows, columns;
  bool a_k_major = true, b_k_major = true;

  GEMMSMITH_SHARED u32 descriptor(u32 slice = 0) const {
    const u32 common = static_cast<u32>(a) << 7 | static_cast<u32>(b) << 10 | u32{!a_k_major} << 15 |
                       u32{!b_k_major} << 16 | columns / 8 << 17 | rows / 16 << 24;
    if (!has_scales(kind)) return common | (kind == MmaKind::i8 ? 2U : 1U) << 4;
    const u32 first_byte = slice * scales_per_slice(kind) % 4;
    return common | first_byte << 4 | u32{kind != MmaKind::mxf4nvf4} << 23 | first_byte << 29;
  }
};

/// A *word* is 4 scales of one row. The same word of 128 rows makes a *sheet*, which takes 4 columns of tensor memory.
constexpr u32 sheet_bytes = 4 * tensor_lanes, sheet_columns = 4;

GEMMSMITH_SHARED u32 scale_offset(u32 row, u32 word) { return word * sheet_bytes + row % 32 * 16 + row / 32 * 4; }
GEMMSMITH_SHARED u64 sheet_descriptor(u32 address) { return shared_descriptor(address, 0, 8 * 16, 0); }

}  // namespace gemmsmith::device
