#pragma once

// The instruction descriptor of `tcgen05.mma`, after tables 39, 42 to 44, 51 and 52 of the PTX ISA.

#include "cuda/model/elements.hpp"

namespace gemmsmith::device::model {

GEMMSMITH_SHARED u32 field(u64 bits, u32 first, u32 count) { return bits >> first & ((1U << count) - 1); }

enum class Side : u8 { a, b };

struct Instruction {
  MmaKind kind;
  u32 bits;

  GEMMSMITH_SHARED u32 m() const { return has_scales(kind) ? field(bits, 27, 2) << 7 : field(bits, 24, 5) << 4; }
  GEMMSMITH_SHARED u32 n() const { return field(bits, 17, 6) << 3; }
  GEMMSMITH_SHARED bool negates() const { return field(bits, 13, 1) != field(bits, 14, 1); }
  GEMMSMITH_SHARED bool is_mn_major(Side side) const { return field(bits, side == Side::a ? 15 : 16, 1) != 0; }
  GEMMSMITH_SHARED bool has_e8m0_scales() const { return field(bits, 23, 1) != 0; }
  /// The byte of a cell that has the first scale.
  GEMMSMITH_SHARED u32 scale_id(Side side) const { return field(bits, side == Side::a ? 29 : 4, 2); }

  GEMMSMITH_SHARED Element type(Side side) const {
    const bool is_first = type_code(side) == 0;
    if (kind == MmaKind::f16) return is_first ? Element::f16 : Element::bf16;
    if (kind == MmaKind::tf32) return Element::tf32;
    if (kind == MmaKind::i8) return is_first ? Element::unsigned8 : Element::signed8;
    if (is_four_bit()) return Element::e2m1;
    return is_first ? Element::e4m3 : Element::e5m2;
  }

  /// The rule that it breaks with this `cta_group`, or null.
  GEMMSMITH_SHARED const char* fault(u32 blocks) const {
    const u32 reserved = is_four_bit() ? 0x0700104B : has_scales(kind) ? 0x8700004B : 0x20800040;
    if ((bits & reserved) != 0) return "a reserved bit of the instruction descriptor is set";
    if (field(bits, 2, 1) != 0 || field(bits, 0, 2) != 0) return "not modelled: sparsity";
    if (is_four_bit() && field(bits, 31, 1) != 0) return "not modelled: K = 96";
    if (const char* rule = has_scales(kind) ? scales_fault() : sums_fault()) return rule;
    if (const char* rule = types_fault()) return rule;
    return shape_fault(blocks);
  }

 private:
  GEMMSMITH_SHARED bool is_four_bit() const { return kind == MmaKind::mxf4 || kind == MmaKind::mxf4nvf4; }
  GEMMSMITH_SHARED u32 type_code(Side side) const { return field(bits, side == Side::a ? 7 : 10, 3); }

  GEMMSMITH_SHARED const char* scales_fault() const {
    if (!has_e8m0_scales() && kind != MmaKind::mxf4nvf4) return "this kind of mma needs ue8m0 scales";
    const bool is_aligned = ((scale_id(Side::a) | scale_id(Side::b)) & (scales_per_row(kind) - 1)) == 0;
    return is_aligned ? nullptr : "a scale factor id is not a multiple of the scale vector's size";
  }

  GEMMSMITH_SHARED const char* sums_fault() const {
    const bool is_integer = kind == MmaKind::i8;
    const u32 type = field(bits, 4, 2);
    if (type == 0 && (kind == MmaKind::f16 || kind == MmaKind::f8f6f4)) return "not modelled: sums in f16";
    if (type != (is_integer ? 2 : 1)) return "the type of D does not suit the kind of mma";
    if (field(bits, 3, 1) != 0) return is_integer ? "not modelled: saturation" : "only kind i8 can saturate";
    if (is_integer && field(bits, 13, 2) != 0) return "kind i8 cannot negate";
    return field(bits, 30, 2) == 0 ? nullptr : "not modelled: the shift of mma.ws";
  }

  GEMMSMITH_SHARED const char* types_fault() const {
    const bool is_f8f6f4 = kind == MmaKind::f8f6f4 || kind == MmaKind::mxf8f6f4;
    const u32 allowed = is_f8f6f4 ? 0b111011 : kind == MmaKind::tf32 ? 0b100 : is_four_bit() ? 0b10 : 0b11;
    const u32 used = 1U << type_code(Side::a) | 1U << type_code(Side::b);
    if ((used & ~allowed) != 0) return "the type of A or B does not suit the kind of mma";
    if (is_f8f6f4 && used > 0b11) return "not modelled: padded elements of 4 or 6 bits";
    if (kind == MmaKind::f16 && used == 0b11) return "not modelled: f16 times bf16";
    return is_four_bit() && field(bits, 15, 2) != 0 ? "4-bit operands must be K-major" : nullptr;
  }

  GEMMSMITH_SHARED const char* shape_fault(u32 blocks) const {
    if (m() == 64 * blocks) return "not modelled: 64 rows in a block";
    if (m() != 128 * blocks) return "M does not suit the cta_group";
    const bool has_transposed_bytes = is_mn_major(Side::b) && bits_of(type(Side::b)) == 8;
    const bool is_coarse = has_transposed_bytes || (kind == MmaKind::i8 && (blocks == 2 || n() > 32));
    const u32 step = (is_coarse ? 16 : 8) * blocks;
    return n() != 0 && n() <= 256 && (n() & (step - 1)) == 0 ? nullptr : "N is not one that this mma allows";
  }
};

}  // namespace gemmsmith::device::model
