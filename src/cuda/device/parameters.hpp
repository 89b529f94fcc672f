#pragma once

// What the host passes to every kernel: a `Geometry`, one `Strided` per tensor, and one `TensorMap` per tensor that TMA
// moves.

#include "basics.hpp"
#include "tile_order.hpp"

namespace gemmsmith::device {

struct Geometry {
  u32 rows = 0;
  /// The number of base columns.
  u32 width = 0;
  u32 k_steps = 0;
  /// Of those, the ones in the first segment of the operands.
  u32 first_k_steps = 0;
  TileOrder order;
};

/// Strides count elements, and batch axes come innermost first.
struct Strided {
  void* data = nullptr;
  /// The bits of a number from the host, or where a counter starts.
  u64 number = 0;
  i64 row_stride = 0;
  i64 column_stride = 0;
  i64 batch_strides[batch_axes] = {};
  /// For `Access::folded`: an element's further terms follow it at this stride, up to `terms_end` from `data`.
  i64 term_stride = 0;
  i64 terms_end = 0;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class T, int size>
struct Array {
  T items[size > 0 ? size : 1];
};

/// A K-major A has a second tensor map, after all others, with boxes of this many rows for the matrix's last tile.
constexpr int edge_lines = 32;

/// A reduction across rows leaves a partial result for every this many.
constexpr int piece_rows = 16;

/// How a kernel reaches one port of its epilogue.
enum class Access : u8 {
  /// A number among the kernel's parameters.
  host_number,
  /// Each element on its own, under a bounds check. It works for any tensor.
  direct,
  /// No memory: each element is its own offset.
  counter,
  /// The two stages of a reduction: an output that takes partial results, and an input that folds them.
  reduced,
  folded,
  /// `map` only: each thread's run of columns at once, 16 bytes at a time.
  vector,
  /// From here on, ports take shared memory.
  /// `hopper` only: one value per column, or per row, that spare warps put in shared memory.
  row_vector,
  column_vector,
  /// `hopper` only: through shared memory by TMA, for a row-major or a column-major tensor.
  staged,
  staged_transposed
};

}  // namespace gemmsmith::device
