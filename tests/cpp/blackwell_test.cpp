// Blackwell's descriptors and layouts, against the numbers that CUTLASS and Triton give for the same operands.

#include <gtest/gtest.h>

#include <span>

#include "cuda/device/blackwell/descriptors.hpp"
#include "cuda/device/common/fragment.hpp"

namespace gemmsmith::device {
namespace {

struct KnownInstruction {
  MmaShape shape;
  u32 descriptor;
};

// CUTLASS 4.7.0: UMMA::make_instr_desc.
constexpr KnownInstruction cutlass_instructions[] = {
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 32}, 0x08080010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 256, 256}, 0x10400010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 256, 64, false, true}, 0x10108010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 96, true, false}, 0x08190010},
    {{MmaKind::f16, MmaType::bf16, MmaType::bf16, 128, 160}, 0x08280490},
    {{MmaKind::f16, MmaType::bf16, MmaType::bf16, 256, 192, false, false}, 0x10318490},
    {{MmaKind::f16, MmaType::bf16, MmaType::bf16, 256, 128, true, false}, 0x10210490},
    {{MmaKind::tf32, MmaType::tf32, MmaType::tf32, 128, 224}, 0x08380910},
    {{MmaKind::tf32, MmaType::tf32, MmaType::tf32, 256, 128}, 0x10200910},
    {{MmaKind::f8f6f4, MmaType::e4m3, MmaType::e4m3, 256, 256}, 0x10400010},
    {{MmaKind::f8f6f4, MmaType::e4m3, MmaType::e5m2, 128, 64}, 0x08100410},
    {{MmaKind::f8f6f4, MmaType::e5m2, MmaType::e4m3, 256, 32}, 0x10080090},
    {{MmaKind::f8f6f4, MmaType::e5m2, MmaType::e5m2, 128, 128}, 0x08200490},
    {{MmaKind::i8, MmaType::s8, MmaType::s8, 128, 32}, 0x080804A0},
    {{MmaKind::i8, MmaType::s8, MmaType::s8, 256, 256}, 0x104004A0},
};

// Triton 3.6.0: tcgen05.mma in the PTX of tl.dot for sm_100, where it is not used for int8.
constexpr KnownInstruction triton_instructions[] = {
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 32}, 0x08080010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 256}, 0x08400010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 32, true, false}, 0x08090010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 64, false, false}, 0x08118010},
    {{MmaKind::f16, MmaType::f16, MmaType::f16, 128, 256, false, true}, 0x08408010},
    {{MmaKind::f16, MmaType::bf16, MmaType::bf16, 128, 128, true, false}, 0x08210490},
    {{MmaKind::tf32, MmaType::tf32, MmaType::tf32, 128, 64}, 0x08100910},
    {{MmaKind::f8f6f4, MmaType::e4m3, MmaType::e4m3, 128, 128}, 0x08200010},
    {{MmaKind::f8f6f4, MmaType::e4m3, MmaType::e5m2, 128, 256}, 0x08400410},
    {{MmaKind::f8f6f4, MmaType::e5m2, MmaType::e4m3, 128, 64}, 0x08100090},
};

void expect_known_instructions(std::span<const KnownInstruction> table) {
  for (const auto& [shape, descriptor] : table) {
    EXPECT_FALSE(has_scales(shape.kind));
    for (u32 slice = 0; slice < stage_slices; ++slice) EXPECT_EQ(shape.descriptor(slice), descriptor);
  }
}

TEST(BlackwellInstruction, MatchesCutlass) { expect_known_instructions(cutlass_instructions); }
TEST(BlackwellInstruction, MatchesTriton) { expect_known_instructions(triton_instructions); }

/// For each slice: its descriptor, and the column of its scales in tensor memory, counted from the first slice's.
struct KnownScaledInstruction {
  MmaShape shape;
  u32 descriptors[stage_slices], columns[stage_slices];
};

// CUTLASS 4.7.0: UMMA::make_runtime_instr_desc_block_scaled, at the addresses of an MMA's FrgTypeSFA and FrgTypeSFB.
constexpr KnownScaledInstruction cutlass_scaled_instructions[] = {
    {{MmaKind::mxf8f6f4, MmaType::e4m3, MmaType::e4m3, 128, 128},
     {0x08A00000, 0x28A00010, 0x48A00020, 0x68A00030},
     {0, 0, 0, 0}},
    {{MmaKind::mxf8f6f4, MmaType::e4m3, MmaType::e5m2, 256, 128},
     {0x10A00400, 0x30A00410, 0x50A00420, 0x70A00430},
     {0, 0, 0, 0}},
    {{MmaKind::mxf8f6f4, MmaType::e5m2, MmaType::e4m3, 128, 64},
     {0x08900080, 0x28900090, 0x489000A0, 0x689000B0},
     {0, 0, 0, 0}},
    {{MmaKind::mxf4, MmaType::e2m1, MmaType::e2m1, 128, 128},
     {0x08A00480, 0x48A004A0, 0x08A00480, 0x48A004A0},
     {0, 0, 4, 4}},
    {{MmaKind::mxf4, MmaType::e2m1, MmaType::e2m1, 256, 256},
     {0x10C00480, 0x50C004A0, 0x10C00480, 0x50C004A0},
     {0, 0, 4, 4}},
    {{MmaKind::mxf4nvf4, MmaType::e2m1, MmaType::e2m1, 128, 128},
     {0x08200480, 0x08200480, 0x08200480, 0x08200480},
     {0, 4, 8, 12}},
    {{MmaKind::mxf4nvf4, MmaType::e2m1, MmaType::e2m1, 256, 64},
     {0x10100480, 0x10100480, 0x10100480, 0x10100480},
     {0, 4, 8, 12}},
};

// Triton 3.6.0: tcgen05.mma in the PTX of tl.dot_scaled for sm_100.
constexpr KnownScaledInstruction triton_scaled_instructions[] = {
    {{MmaKind::mxf8f6f4, MmaType::e4m3, MmaType::e4m3, 128, 128},
     {0x08A00000, 0x28A00010, 0x48A00020, 0x68A00030},
     {0, 0, 0, 0}},
    {{MmaKind::mxf8f6f4, MmaType::e5m2, MmaType::e4m3, 128, 256},
     {0x08C00080, 0x28C00090, 0x48C000A0, 0x68C000B0},
     {0, 0, 0, 0}},
    {{MmaKind::mxf4, MmaType::e2m1, MmaType::e2m1, 128, 128},
     {0x08A00480, 0x48A004A0, 0x08A00480, 0x48A004A0},
     {0, 0, 4, 4}},
    {{MmaKind::mxf4nvf4, MmaType::e2m1, MmaType::e2m1, 128, 128},
     {0x08200480, 0x08200480, 0x08200480, 0x08200480},
     {0, 4, 8, 12}},
};

void expect_known_scaled_instructions(std::span<const KnownScaledInstruction> table) {
  for (const auto& [shape, descriptors, columns] : table) {
    for (u32 slice = 0; slice < stage_slices; ++slice) {
      EXPECT_EQ(shape.descriptor(slice), descriptors[slice]) << "slice " << slice;
      const u32 word = slice * scales_per_slice(shape.kind) / 4;
      EXPECT_EQ(word * sheet_columns, columns[slice]) << "slice " << slice << " of " << descriptors[0];
    }
  }
}

TEST(BlackwellScaledInstruction, MatchesCutlass) { expect_known_scaled_instructions(cutlass_scaled_instructions); }
TEST(BlackwellScaledInstruction, MatchesTriton) { expect_known_scaled_instructions(triton_scaled_instructions); }

struct KnownOperand {
  u32 address;
  bool k_major;
  u32 swizzle;
  u64 descriptors[stage_slices];
};

constexpr u64 leading_offset_field = u64{0x3FFF} << 16;

// CUTLASS 4.7.0: UMMA::make_umma_desc of each slice of a tile_to_shape of Layout_K_SW128_Atom, for 16, 32 and 8 bits.
constexpr KnownOperand cutlass_k_major_operands[] = {
    {0x400, true, 128, {0x4000404000010040, 0x4000404000010042, 0x4000404000010044, 0x4000404000010046}},
    {0x4400, true, 128, {0x4000404000010440, 0x4000404000010442, 0x4000404000010444, 0x4000404000010446}},
    {0x30800, true, 128, {0x4000404000013080, 0x4000404000013082, 0x4000404000013084, 0x4000404000013086}},
};

// CUTLASS 4.7.0: the same of Layout_MN_SW{128,64,32}_Atom<half_t>, tiled along k first, with 2, 4, 3 and 3 boxes.
constexpr KnownOperand cutlass_mn_major_operands[] = {
    {0x400, false, 128, {0x4000404002000040, 0x40004040020000C0, 0x4000404002000140, 0x40004040020001C0}},
    {0x24400, false, 128, {0x4000404002002440, 0x40004040020024C0, 0x4000404002002540, 0x40004040020025C0}},
    {0x4400, false, 64, {0x8000402001000440, 0x8000402001000480, 0x80004020010004C0, 0x8000402001000500}},
    {0x4400, false, 32, {0xC000401000800440, 0xC000401000800460, 0xC000401000800480, 0xC0004010008004A0}},
};

// Triton 3.6.0: tcgen05.mma's operands for tl.dot and tl.dot_scaled. K-major of 16, 32, 8 and 4 bits, then two boxes.
constexpr KnownOperand triton_operands[] = {
    {0x0, true, 128, {0x4000404000000000, 0x4000404000000002, 0x4000404000000004, 0x4000404000000006}},
    {0x4000, true, 128, {0x4000404000000400, 0x4000404000000402, 0x4000404000000404, 0x4000404000000406}},
    {0x8000, true, 128, {0x4000404000000800, 0x4000404000000802, 0x4000404000000804, 0x4000404000000806}},
    {0x4000, true, 128, {0x4000404000000400, 0x4000404000000402, 0x4000404000000404, 0x4000404000000406}},
    {0x4000, false, 128, {0x4000404002000400, 0x4000404002000480, 0x4000404002000500, 0x4000404002000580}},
    {0x8000, false, 128, {0x4000404002000800, 0x4000404002000880, 0x4000404002000900, 0x4000404002000980}},
};

// Triton 3.6.0: tcgen05.mma's B for tl.dot of fp16, N-major with 64, 32 and 16 columns.
constexpr KnownOperand triton_one_box_operands[] = {
    {0x4000, false, 128, {0x4000404000000400, 0x4000404000000480, 0x4000404000000500, 0x4000404000000580}},
    {0x4000, false, 64, {0x8000402000000400, 0x8000402000000440, 0x8000402000000480, 0x80004020000004C0}},
    {0x4000, false, 32, {0xC000401000000400, 0xC000401000000420, 0xC000401000000440, 0xC000401000000460}},
};

void expect_known_operands(std::span<const KnownOperand> table, u64 ignored = 0) {
  for (const auto& [address, k_major, swizzle, descriptors] : table) {
    for (u32 slice = 0; slice < stage_slices; ++slice)
      EXPECT_EQ(operand_descriptor(address, k_major, swizzle, slice) & ~ignored, descriptors[slice] & ~ignored);
  }
}

TEST(BlackwellOperand, MatchesCutlass) {
  expect_known_operands(cutlass_mn_major_operands);
  // A swizzled K-major operand has no use for the leading offset. CUTLASS writes 1 there, and Triton 0.
  expect_known_operands(cutlass_k_major_operands, leading_offset_field);
}

TEST(BlackwellOperand, MatchesTriton) {
  expect_known_operands(triton_operands);
  // The leading offset goes to the next box, and these have none.
  expect_known_operands(triton_one_box_operands, leading_offset_field);
}

TEST(BlackwellScales, LieWhereCutlassHasThem) {
  // CUTLASS 4.7.0: Sm1xxBlockScaledConfig<16>::deduce_smem_layoutSFA, for a tile of 128 rows and 256 k.
  constexpr struct {
    u32 row, offsets[4];
  } rows[] = {
      {0, {0, 512, 1024, 1536}},   {1, {16, 528, 1040, 1552}},     {7, {112, 624, 1136, 1648}},
      {8, {128, 640, 1152, 1664}}, {31, {496, 1008, 1520, 2032}},  {32, {4, 516, 1028, 1540}},
      {33, {20, 532, 1044, 1556}}, {64, {8, 520, 1032, 1544}},     {77, {216, 728, 1240, 1752}},
      {96, {12, 524, 1036, 1548}}, {127, {508, 1020, 1532, 2044}},
  };
  for (const auto& [row, offsets] : rows) {
    for (u32 word = 0; word < 4; ++word) EXPECT_EQ(scale_offset(row, word), offsets[word]);
  }
}

TEST(BlackwellScales, AreCopiedAsCutlassCopiesThem) {
  // CUTLASS 4.7.0: get_utccp_smem_desc_tensor and partition_D for SM100_UTCCP_4x32dp128bit_1cta, of scales at 0x8400.
  constexpr struct {
    u64 source;
    u32 column;
  } copies[] = {
      {0x0000400800010840, 0},
      {0x0000400800010860, 4},
      {0x0000400800010880, 8},
      {0x00004008000108A0, 12},
  };
  for (u32 sheet = 0; sheet < 4; ++sheet) {
    // The leading offset goes to a line's next 16 bytes, and this copy takes only the first.
    EXPECT_EQ(sheet_descriptor(0x8400 + sheet * sheet_bytes) & ~leading_offset_field,
              copies[sheet].source & ~leading_offset_field);
    EXPECT_EQ(sheet * sheet_columns, copies[sheet].column);
  }
}

TEST(BlackwellScales, AreCopiedAsTritonCopiesThem) {
  // Triton 3.6.0: tcgen05.cp in the PTX of Gluon's tcgen05_copy to a TensorMemoryScalesLayout of 128 by 8, from 0.
  constexpr u64 sources[] = {0x0000400800000000, 0x0008400800000020};
  // The base offset shifts a swizzle's pattern, and sheets have none. Triton fills it from the address, CUTLASS with 0.
  constexpr u64 base_offset_field = u64{7} << 49;
  for (u32 sheet = 0; sheet < 2; ++sheet)
    EXPECT_EQ(sheet_descriptor(sheet * sheet_bytes), sources[sheet] & ~base_offset_field);
}

TEST(BlackwellSums, HaveCutlassAddresses) {
  // CUTLASS 4.7.0: make_fragment_C of SM100_MMA_F16BF16_SS, 128 by 256.
  constexpr struct {
    u32 row, column, address;
  } sums[] = {
      {0, 255, 0xFF},
      {1, 0, 0x10000},
      {48, 16, 0x300010},
      {127, 200, 0x7F00C8},
  };
  for (const auto& [row, column, address] : sums) EXPECT_EQ(tensor_address(row, column), address);
}

TEST(BlackwellSums, AreLoadedFromEachWarpsOwnLanes) {
  // CUTLASS 4.7.0: the first rows of each warp's two loads, in make_tmem_copy of SM100_TMEM_LOAD_16dp256b2x.
  constexpr u32 lanes[4][2] = {{0, 16}, {32, 48}, {64, 80}, {96, 112}};
  for (u32 warp = 0; warp < 8; ++warp) EXPECT_EQ(first_lane_of(warp), lanes[warp % 4][warp / 4]);
}

TEST(BlackwellSums, ReachThreadsAsFragmentMapSays) {
  // CUTLASS 4.7.0: each thread's addresses, by ValID and DstLayout of Copy_Traits<SM100_TMEM_LOAD_16dp256b2x>.
  constexpr u32 addresses[warp_size][patch_positions] = {
      {0x00000, 0x00001, 0x80000, 0x80001, 0x00008, 0x00009, 0x80008, 0x80009},
      {0x00002, 0x00003, 0x80002, 0x80003, 0x0000A, 0x0000B, 0x8000A, 0x8000B},
      {0x00004, 0x00005, 0x80004, 0x80005, 0x0000C, 0x0000D, 0x8000C, 0x8000D},
      {0x00006, 0x00007, 0x80006, 0x80007, 0x0000E, 0x0000F, 0x8000E, 0x8000F},
      {0x10000, 0x10001, 0x90000, 0x90001, 0x10008, 0x10009, 0x90008, 0x90009},
      {0x10002, 0x10003, 0x90002, 0x90003, 0x1000A, 0x1000B, 0x9000A, 0x9000B},
      {0x10004, 0x10005, 0x90004, 0x90005, 0x1000C, 0x1000D, 0x9000C, 0x9000D},
      {0x10006, 0x10007, 0x90006, 0x90007, 0x1000E, 0x1000F, 0x9000E, 0x9000F},
      {0x20000, 0x20001, 0xA0000, 0xA0001, 0x20008, 0x20009, 0xA0008, 0xA0009},
      {0x20002, 0x20003, 0xA0002, 0xA0003, 0x2000A, 0x2000B, 0xA000A, 0xA000B},
      {0x20004, 0x20005, 0xA0004, 0xA0005, 0x2000C, 0x2000D, 0xA000C, 0xA000D},
      {0x20006, 0x20007, 0xA0006, 0xA0007, 0x2000E, 0x2000F, 0xA000E, 0xA000F},
      {0x30000, 0x30001, 0xB0000, 0xB0001, 0x30008, 0x30009, 0xB0008, 0xB0009},
      {0x30002, 0x30003, 0xB0002, 0xB0003, 0x3000A, 0x3000B, 0xB000A, 0xB000B},
      {0x30004, 0x30005, 0xB0004, 0xB0005, 0x3000C, 0x3000D, 0xB000C, 0xB000D},
      {0x30006, 0x30007, 0xB0006, 0xB0007, 0x3000E, 0x3000F, 0xB000E, 0xB000F},
      {0x40000, 0x40001, 0xC0000, 0xC0001, 0x40008, 0x40009, 0xC0008, 0xC0009},
      {0x40002, 0x40003, 0xC0002, 0xC0003, 0x4000A, 0x4000B, 0xC000A, 0xC000B},
      {0x40004, 0x40005, 0xC0004, 0xC0005, 0x4000C, 0x4000D, 0xC000C, 0xC000D},
      {0x40006, 0x40007, 0xC0006, 0xC0007, 0x4000E, 0x4000F, 0xC000E, 0xC000F},
      {0x50000, 0x50001, 0xD0000, 0xD0001, 0x50008, 0x50009, 0xD0008, 0xD0009},
      {0x50002, 0x50003, 0xD0002, 0xD0003, 0x5000A, 0x5000B, 0xD000A, 0xD000B},
      {0x50004, 0x50005, 0xD0004, 0xD0005, 0x5000C, 0x5000D, 0xD000C, 0xD000D},
      {0x50006, 0x50007, 0xD0006, 0xD0007, 0x5000E, 0x5000F, 0xD000E, 0xD000F},
      {0x60000, 0x60001, 0xE0000, 0xE0001, 0x60008, 0x60009, 0xE0008, 0xE0009},
      {0x60002, 0x60003, 0xE0002, 0xE0003, 0x6000A, 0x6000B, 0xE000A, 0xE000B},
      {0x60004, 0x60005, 0xE0004, 0xE0005, 0x6000C, 0x6000D, 0xE000C, 0xE000D},
      {0x60006, 0x60007, 0xE0006, 0xE0007, 0x6000E, 0x6000F, 0xE000E, 0xE000F},
      {0x70000, 0x70001, 0xF0000, 0xF0001, 0x70008, 0x70009, 0xF0008, 0xF0009},
      {0x70002, 0x70003, 0xF0002, 0xF0003, 0x7000A, 0x7000B, 0xF000A, 0xF000B},
      {0x70004, 0x70005, 0xF0004, 0xF0005, 0x7000C, 0x7000D, 0xF000C, 0xF000D},
      {0x70006, 0x70007, 0xF0006, 0xF0007, 0x7000E, 0x7000F, 0xF000E, 0xF000F},
  };
  using Map = FragmentMap<1>;
  for (u32 thread = 0; thread < warp_size; ++thread) {
    for (int word = 0; word < patch_positions; ++word)
      EXPECT_EQ(tensor_address(Map::row(thread, word), Map::column(thread, word)), addresses[thread][word]);
  }
}

}  // namespace
}  // namespace gemmsmith::device
