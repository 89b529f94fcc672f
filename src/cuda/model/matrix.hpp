#pragma once

// A matrix in shared memory: its descriptor (table 40 of the PTX ISA) and the canonical layouts (9.7.16.3.3).

#include "cuda/model/instruction.hpp"

namespace gemmsmith::device::model {

/// A descriptor holds these bits of an address.
constexpr u32 described_bits = 0x3FFFF;

/// A *row* is one of A's or a column of B, and its k are counted in bytes. The layouts are made of *patterns* of eight
/// *lines*, each as wide as the swizzle or else 16 bytes. A line runs along k, or across it if the matrix is MN-major.
class Matrix {
 public:
  GEMMSMITH_SHARED explicit Matrix(u64 descriptor, bool is_mn_major = false, u32 element_bits = 8)
      : descriptor_(descriptor), is_mn_major_(is_mn_major), element_shift_(element_bits / 16) {}
  GEMMSMITH_SHARED Matrix(u64 descriptor, Instruction instruction, Side side)
      : Matrix(descriptor, instruction.is_mn_major(side), bits_of(instruction.type(side))) {}

  GEMMSMITH_SHARED bool is_mn_major() const { return is_mn_major_; }
  GEMMSMITH_SHARED u32 start() const { return field(descriptor_, 0, 14) << 4; }

  GEMMSMITH_SHARED u32 address(u32 row, u32 byte) const {
    const u32 plain = unswizzled(row, byte);
    return plain ^ (plain >> 3 & (line_bytes() - 16));
  }

  GEMMSMITH_SHARED u32 unswizzled(u32 row, u32 byte) const {
    const u32 line = is_mn_major_ ? byte >> element_shift_ : row;
    const u32 along = is_mn_major_ ? row << element_shift_ | (byte & ((1U << element_shift_) - 1)) : byte;
    const bool swaps = is_mn_major_ && swizzle() == 0;
    return start() + (line % 8 << line_shift()) + line / 8 * (swaps ? leading() : stride()) +
           (along & (line_bytes() - 1)) + (along >> line_shift()) * (swaps ? stride() : leading());
  }

  /// The rule that it breaks if so many rows and bytes are read, or null.
  GEMMSMITH_SHARED const char* fault(u32 rows, u32 bytes) const {
    if (field(descriptor_, 46, 3) != 1) return "bits 46 to 48 of a matrix descriptor must be 0b001";
    if ((descriptor_ & 0x1FE00000C000C000) != 0) return "a reserved bit of a matrix descriptor is set";
    if (field(descriptor_, 52, 1) != 0) return "not modelled: an absolute leading address";
    if (field(descriptor_, 49, 3) != 0) return "not modelled: a matrix base offset";
    if (swizzle() == 1) return "not modelled: the swizzle with atoms of 32 bytes";
    if (swizzle() % 2 != 0) return "a matrix descriptor has an invalid swizzle";
    if (is_mn_major_ && element_shift_ == 2) return "MN-major tf32 needs the swizzle with atoms of 32 bytes";
    if (swizzle() == 0) return nullptr;

    const u32 lines = is_mn_major_ ? bytes >> element_shift_ : rows;
    const u32 length = is_mn_major_ ? rows << element_shift_ : bytes;
    const u32 in_pattern = 8 * line_bytes() - 1, offset = start() & in_pattern;
    if (offset != 0 && offset + length > line_bytes()) return "a swizzled matrix starts off its pattern's boundary";
    const u32 steps = (lines > 8 ? stride() : 0) | (length > line_bytes() ? leading() : 0);
    return (steps & in_pattern) == 0 ? nullptr : "a swizzled matrix has a stride that is not whole patterns";
  }

 private:
  GEMMSMITH_SHARED u32 leading() const { return field(descriptor_, 16, 14) << 4; }
  GEMMSMITH_SHARED u32 stride() const { return field(descriptor_, 32, 14) << 4; }
  GEMMSMITH_SHARED u32 swizzle() const { return field(descriptor_, 61, 3); }
  GEMMSMITH_SHARED u32 line_shift() const { return swizzle() == 0 ? 4 : 8 - swizzle() / 2; }
  GEMMSMITH_SHARED u32 line_bytes() const { return 1U << line_shift(); }

  u64 descriptor_;
  bool is_mn_major_;
  u32 element_shift_;
};

}  // namespace gemmsmith::device::model
