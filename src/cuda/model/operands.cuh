#pragma once

// Reads the operands of `mma` and `cp` from the shared memory of either block.

#include "cuda/model/state.cuh"

namespace gemmsmith::device::model {

GEMMSMITH_DEVICE u32 first_described_address() { return shared_address(0) & described_bits; }

/// Where the addresses in descriptors count from.
GEMMSMITH_DEVICE const volatile u8* window_of(u32 rank) {
  const u8* memory = shared_memory;
  return (rank == own_rank() ? memory : pointer_in(rank, memory)) - first_described_address();
}

GEMMSMITH_DEVICE u32 word_around(const volatile u8* window, u32 address) {
  return *reinterpret_cast<const volatile u32*>(window + (address & ~3U));
}

/// The `word`-th four bytes along a row's k.
GEMMSMITH_DEVICE u32 read_word(const volatile u8* window, const Matrix& matrix, u32 row, u32 word) {
  if (!matrix.is_mn_major()) return word_around(window, matrix.address(row, 4 * word));
  u32 bytes = 0;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) bytes |= u32{window[matrix.address(row, 4 * word + i)]} << 8 * i;
  return bytes;
}

/// One block's share of an operand.
struct Operand {
  Matrix matrix;
  u32 rows, bytes;
};

/// A `cp` has only side A.
GEMMSMITH_DEVICE Operand operand_of(const Operation& operation, Side side) {
  if (operation.type == Operation::Type::cp) return {Matrix(operation.a), copy_rows, 4 * copy_columns};
  const bool is_a = side == Side::a;
  return {Matrix(is_a ? operation.a : operation.b, operation.instruction, side),
          is_a ? memory_lanes : operation.instruction.n() >> (operation.blocks - 1), 4 * depth_words};
}

GEMMSMITH_DEVICE u32 sides_of(const Operation& operation) { return operation.type == Operation::Type::mma ? 2 : 1; }

/// A checksum of one word in every 16 rows of the operands. Threads can share it out and add up their results.
GEMMSMITH_OUT_OF_LINE u32 fingerprint(const Operation& operation, u32 thread, u32 threads) {
  u32 sum = 0;
#pragma unroll 1
  for (u32 part = 0; part < sides_of(operation) * operation.blocks; ++part) {
    const Operand operand = operand_of(operation, part < operation.blocks ? Side::a : Side::b);
    const volatile u8* window = window_of(rank_in_group(operation.blocks, part % 2));
#pragma unroll 1
    for (u32 row = 16 * thread + 7; row < operand.rows; row += 16 * threads) {
      sum += word_around(window, operand.matrix.address(row, operand.bytes - 1)) * (part << 9 | row);
    }
  }
  return sum;
}

}  // namespace gemmsmith::device::model
