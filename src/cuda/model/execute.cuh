#pragma once

// What `mma` and `cp` do to one block's tensor memory. Each of the engine's warps has a quarter of the lanes.

#include "cuda/model/operands.cuh"

namespace gemmsmith::device::model {

GEMMSMITH_DEVICE u32 engine_thread() { return threadIdx.x - kernel_threads; }

GEMMSMITH_DEVICE void copy(const Operation& operation, u32 rank) {
  const Matrix matrix(operation.a);
#pragma unroll 1
  for (u32 word = 0; word < copy_columns; ++word) {
    block_of(rank).cells[operation.to + word][engine_thread()] =
        read_word(window_of(rank), matrix, engine_thread() % copy_rows, word);
  }
}

/// A warp works on a square of 32 by 32 sums. Each thread decodes one of its rows and one of its columns, and adds up a
/// *patch* of 4 rows by 8 columns.
struct Patch {
  static constexpr u32 rows = 4, columns = 8;
  static GEMMSMITH_DEVICE u32 first_row() { return thread_in_warp() % 8 * rows; }
  static GEMMSMITH_DEVICE u32 first_column() { return thread_in_warp() / 8 * columns; }

  /// Takes each thread's value for its row and column, and calls `visit(row, column, a, b)` with those of the patch.
  template <class Visit>
  static GEMMSMITH_DEVICE void spread(float own_a, float own_b, const Visit& visit) {
    float a[rows];
#pragma unroll
    for (u32 i = 0; i < rows; ++i) a[i] = __shfl_sync(~0U, own_a, first_row() + i);
#pragma unroll
    for (u32 j = 0; j < columns; ++j) {
      const float b = __shfl_sync(~0U, own_b, first_column() + j);
#pragma unroll
      for (u32 i = 0; i < rows; ++i) visit(i, j, a[i], b);
    }
  }
};

/// With two blocks, each has its own rows of A and D and all of B's scales, and B's columns are shared out in halves.
GEMMSMITH_OUT_OF_LINE void multiply_square(const Operation& operation, u32 rank, u32 first_column) {
  const Instruction instruction = operation.instruction;
  const Operand a = operand_of(operation, Side::a), b = operand_of(operation, Side::b);
  const ElementReader read_a(instruction.type(Side::a)), read_b(instruction.type(Side::b));
  const float sign = instruction.negates() ? -1.0F : 1.0F;
  const u32 row = engine_thread(), quarter = row / quarter_lanes;
  const u32 column = min(first_column + thread_in_warp(), instruction.n() - 1);
  const u32 half = column < b.rows ? 0 : 1;
  const volatile u8* a_window = window_of(rank);
  const volatile u8* b_window = window_of(rank_in_group(operation.blocks, half));

  Block& block = block_of(rank);
  const u32 patch_column = first_column + Patch::first_column();
  const bool has_patch = patch_column < instruction.n();
  u32* const patch =
      &block.cells[has_patch ? operation.to + patch_column : 0][quarter * quarter_lanes + Patch::first_row()];
  const auto cells_of = [&](u32 j) -> uint4& { return *reinterpret_cast<uint4*>(patch + j * memory_lanes); };
  u32 sums[Patch::columns][Patch::rows];
#pragma unroll
  for (u32 j = 0; j < Patch::columns; ++j) {
    const uint4 cells = has_patch && operation.adds ? cells_of(j) : uint4{};
    sums[j][0] = cells.x, sums[j][1] = cells.y, sums[j][2] = cells.z, sums[j][3] = cells.w;
  }

  // Integers are multiplied as floats, in which one instruction's dot products are exact.
  const bool is_integer = instruction.kind == MmaKind::i8, is_scaled = has_scales(instruction.kind);
  const u32 block_words = depth_words / scales_per_row(instruction.kind);
#pragma unroll 1
  for (u32 word = 0, scale = 0; word < depth_words; ++scale) {
    float dots[Patch::columns][Patch::rows];
#pragma unroll
    for (u32 i = 0; i < 32; ++i) dots[i / 4][i % 4] = is_integer || is_scaled ? 0 : float_of(sums[i / 4][i % 4]);
#pragma unroll 1
    for (const u32 end = word + block_words; word < end; ++word) {
      const u32 a_word = read_word(a_window, a.matrix, row, word);
      const u32 b_word = read_word(b_window, b.matrix, column - half * b.rows, word);
#pragma unroll 1
      for (u32 bit = 0; bit < 32; bit += read_a.bits()) {
        Patch::spread(sign * read_a(a_word, bit), read_b(b_word, bit),
                      [&](u32 i, u32 j, float x, float y) { dots[j][i] = fmaf(x, y, dots[j][i]); });
      }
    }

    if (is_scaled) {
      const auto scale_in = [&](u32 address, Cell cell, Side side) {
        return scale_of(instruction.has_e8m0_scales(), block.cells[address + cell.column][cell.lane],
                        instruction.scale_id(side) + scale);
      };
      Patch::spread(scale_in(operation.a_scales, scale_cell(row, quarter), Side::a),
                    scale_in(operation.b_scales, scale_cell(column, quarter), Side::b),
                    [&](u32 i, u32 j, float x, float y) {
                      sums[j][i] = word_of(add_scaled(float_of(sums[j][i]), dots[j][i], x, y));
                    });
    } else {
#pragma unroll
      for (u32 i = 0; i < 32; ++i) {
        const float dot = dots[i / 4][i % 4];
        sums[i / 4][i % 4] = is_integer ? sums[i / 4][i % 4] + static_cast<int>(dot) : word_of(dot);
      }
    }
  }

  if (!has_patch) return;
#pragma unroll
  for (u32 j = 0; j < Patch::columns; ++j) cells_of(j) = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
}

/// All of the engine's threads call this for an `mma` or a `cp`.
GEMMSMITH_DEVICE void execute(const Operation& operation) {
#pragma unroll 1
  for (u32 index = 0; index < operation.blocks; ++index) {
    const u32 rank = rank_in_group(operation.blocks, index);
    if (operation.type == Operation::Type::cp) {
      copy(operation, rank);
    } else {
#pragma unroll 1
      for (u32 column = 0; column < operation.instruction.n(); column += warp_size) {
        multiply_square(operation, rank, column);
      }
    }
  }
  const u32 found = __reduce_add_sync(~0U, fingerprint(operation, thread_in_warp(), warp_size));
  require(found == operation.fingerprint, "an operand changed between the issue and the end of its mma or cp");
}

}  // namespace gemmsmith::device::model
