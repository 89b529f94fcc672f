#pragma once

// What a block of the `blackwell` kernel keeps in a stage, in tensor memory, and beside the `hopper` kernel's layout.

#include "cuda/device/blackwell/descriptors.hpp"
#include "cuda/device/blackwell/instructions.cuh"
#include "cuda/device/hopper/operands.cuh"

namespace gemmsmith::device {

/// A block has its own rows of A. B's columns are cut into *pieces*, no wider than a panel, and each block of a pair
/// has half of those. Then come sheets of scales: of the block's rows, and of all the tile's columns.
template <class Config>
struct BlackwellStage {
  static constexpr u32 blocks = Config::cluster_rows;
  static constexpr u32 pieces = Config::panels > blocks ? Config::panels : blocks;
  static constexpr u32 own_pieces = pieces / blocks, piece_columns = Config::tile_columns / pieces;
  using A = OperandTile<Config, Config::operand_bytes, Config::a_k_major, tensor_lanes, line_bytes, 1, false>;
  using Piece =
      OperandTile<Config, Config::operand_bytes, Config::b_k_major, piece_columns, Config::b_swizzle, 1, false>;

  static constexpr u32 words = scales_per_slice(Config::kind);
  static constexpr u32 b = A::bytes, a_scales = b + own_pieces * Piece::bytes,
                       b_scales = a_scales + words * sheet_bytes;
  static_assert(b_scales + words * sheet_bytes == Config::stage_bytes);

  /// Tensor memory has two buffers of sums, and then the sheets of each stage.
  static GEMMSMITH_SHARED u32 sums_column(u32 buffer) { return buffer * Config::tile_columns; }
  static GEMMSMITH_SHARED u32 sheet_column(u32 slot, u32 sheet) {
    return sums_column(2) + (slot * 2 * words + sheet) * sheet_columns;
  }
  static_assert(2 * Config::tile_columns + Config::stages * 2 * words * sheet_columns <= Config::tensor_columns);

  static GEMMSMITH_DEVICE u32 rank() { return blockIdx.x % blocks; }
};

template <class Config>
using BlackwellRing = Ring<Config::stages, Config::stage_barriers>;

/// The offsets of what only this kernel has.
template <class Config>
struct OwnMemory {
  static constexpr u32 response = (Config::own_memory + 15) / 16 * 16;
  static constexpr u32 response_barrier = response + 16, sums_barriers = response_barrier + 8;
  static constexpr u32 allocation = sums_barriers + 4 * 8;
  static_assert(allocation + 4 <= Config::own_memory + blackwell_own_bytes);
};

/// The two buffers of sums. The math warps of both blocks release the first block's.
template <class Config>
using SumsRing = Ring<2, OwnMemory<Config>::sums_barriers>;

}  // namespace gemmsmith::device
