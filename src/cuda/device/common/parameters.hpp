#pragma once

// A kernel's parameters: a `Geometry`, a `Strided` for each tensor, and a `TensorMap` for each that TMA moves.

#include "cuda/device/common/basics.hpp"
#include "cuda/device/common/tile_order.hpp"

namespace gemmsmith::device {

/// See `problem::Groups::Axis`.
enum class Ragged : u8 { none, rows, depth, pieces };

/// A matrix of int32, or of int64 if it is `wide`.
struct Indices {
  const u8* data = nullptr;
  i64 row_bytes = 0;
  i64 column_bytes = 0;
  u32 wide = 0;
  /// The size of the axis that they count along.
  u32 limit = 0;
};

/// A group of a ragged K, as the `schedule` kernel lists them in the workspace.
struct alignas(16) RankedGroup {
  Span span;
  u32 index;
};

/// The counters by which clusters claim tiles. They are zero between launches: the last cluster to finish resets them.
struct Tickets {
  u32 claimed_tiles;
  u32 finished_clusters;
};
/// A launch's counters are its tickets, one of the blocks that have ended, and then those of a split K.
constexpr int ticket_counters = sizeof(Tickets) / sizeof(u32), fixed_counters = ticket_counters + 1;

/// The results of the folds that a kernel's last block runs.
struct FoldSizes {
  static constexpr int most = 4;
  struct Matrix {
    u32 rows = 0, width = 0;
  };
  Matrix of[most] = {};
  u32* ended_blocks = nullptr;
};

/// How K is split. A kernel's work is numbered: first the whole tiles, and then each part of each tile that is split.
struct Splits {
  u32 whole_tiles = 0;
  Divisor tiles = {};
  Divisor parts = {};
  /// The k steps of each part. The last has what is left, and if that is meant to be less it is not among `long_parts`.
  u32 steps = 0;
  u32 long_parts = 1;
  /// How many more times a part looks whether the others are done, before it leaves the tile to them.
  u32 patience = 0;
  /// For parts that meet in the workspace: counters like `Tickets`, and room for the sums of each.
  u32* arrivals = nullptr;
  void* sums = nullptr;
};

/// A cluster has nothing better to do than to wait if this is its last work.
constexpr u32 last_patience = 16;

/// How many parts are joined at once. The most that a tile may have, 256, take three rounds.
constexpr u32 join_width = 8;
GEMMSMITH_SHARED u32 counters_per_tile(u32 parts) { return parts <= join_width ? 1 : 3 * divide_up(parts, join_width); }

/// Cache policies, as loads take them. Weights that are read only once should not push anything else out.
constexpr u64 keep_in_l2 = 0x1000000000000000;
constexpr u64 evict_first = 0x12F0000000000000;

struct Geometry {
  u32 rows = 0;
  /// The number of base columns.
  u32 width = 0;
  /// K, or the number of terms of a row sum.
  u32 depth = 0;
  u32 k_steps = 0;
  /// The k steps of the first segment, and the k of each segment, where B is two weights joined along K.
  u32 first_k_steps = 0;
  u32 segment_depths[2] = {};
  /// Under ragged rows it numbers one matrix, with the most rows that the groups could have once padded to tiles.
  TileOrder order;
  /// Or the number of picks.
  u32 groups = 0;
  Indices offsets = {};
  /// The rows that a gather or a row sum reads, or the picks.
  Indices indices = {};
  RankedGroup* longest_first = nullptr;
  /// If it is null, clusters take tiles in turn.
  Tickets* tickets = nullptr;
  Splits splits = {};
  /// The columns that an elastic tile uses, and how many stages of that size there is room for.
  u32 tile_width = 0;
  u32 stages = 0;
  /// The rows that a tall tile of `narrow` uses, unless they are ragged.
  u32 tile_height = 0;
  /// Before the previous kernel has finished, the first blocks prefetch this much of each column of their weights.
  u32 early_blocks = 0;
  u32 early_bytes = 0;
  u64 weight_policy = keep_in_l2;
  FoldSizes folds = {};
  /// Its own among those of a launch that several products share.
  Span blocks = {};

  void bind(void* counters, bool takes_tickets, void* sums) {
    if (counters == nullptr) return;
    if (takes_tickets) tickets = static_cast<Tickets*>(counters);
    folds.ended_blocks = static_cast<u32*>(counters) + ticket_counters;
    splits.arrivals = static_cast<u32*>(counters) + fixed_counters;
    splits.sums = sums;
  }
};

/// Strides count elements, and batch axes come innermost first.
struct Strided {
  void* data = nullptr;
  /// The bits of a number from the host, where a counter starts, or whether to zero an output's unused rows.
  u64 number = 0;
  i64 row_stride = 0;
  i64 column_stride = 0;
  i64 batch_strides[batch_axes] = {};
  /// For `Access::folded`: an element's further terms follow it at this stride, up to `terms_end` from `data`.
  i64 term_stride = 0;
  i64 terms_end = 0;
  /// For a port that is `blocked`: see `problem::Blocks`.
  Divisor block_rows = {};
  Divisor block_columns = {};
  u32 first_row = 0;
  u32 first_column = 0;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class T, int size>
struct Array {
  T items[size > 0 ? size : 1];
};

constexpr int warps_per_group = 4;
constexpr int math_warps = 2 * warps_per_group;
/// Of `hopper` and `blackwell`, in which one more group feeds those.
constexpr int pipeline_threads = (math_warps + warps_per_group) * warp_size;

/// One wgmma multiplies a *slab* of rows over a *slice* of k. A *stage* of shared memory holds one k step: 4 slices of
/// both operands, which make a *line* of 128 bytes for each row of A and each column of B.
constexpr int slab_rows = 64;
constexpr int slice_bytes = 32;
constexpr int stage_slices = 4;
constexpr int line_bytes = stage_slices * slice_bytes;
constexpr int slab_bytes = slab_rows * line_bytes;
/// The same in k, for 16-bit operands. Only those may also lie with their lines across k.
constexpr int slice_depth = slice_bytes / 2;
constexpr int stage_depth = stage_slices * slice_depth;

/// At full precision `hopper` multiplies a float32 as so many terms of bfloat16.
constexpr int float_terms = 3;

/// A sparse instruction covers twice the k. So a stage has half the slices, and the sparse operand's lines are halved.
constexpr int sparse_stage_slices = stage_slices / 2;
/// A *record* says which elements of 64 k a sparse operand keeps.
constexpr int record_bytes = 8;
constexpr int record_depth = 64;

/// An elastic tile of `hopper` chooses its width at run time: above a quarter of its own, in whole chunks or halves.
constexpr int elastic_chunk = 16;

constexpr int map_threads = 256;

/// A tile of `thin`.
constexpr int thin_rows = 16;
constexpr int thin_columns = 32;

/// How `narrow` applies B's scales along k.
enum class Scaling : u8 {
  none,
  /// To each weight as it is decoded: by one 16-bit factor, or by the sum of two terms where one lacks the precision.
  factor,
  two_terms,
  /// The same for MXFP4, whose factor includes its decoder's gain in those stages whose scales leave room for that.
  power,
  /// To the sums of each group, in float32.
  promoted
};

/// The words of an entry in `narrow`'s table of scales, which is read by one load.
GEMMSMITH_SHARED int entry_words(Scaling scaling, bool has_zero_points) {
  const int words = scaling == Scaling::none ? 0 : scaling == Scaling::factor || scaling == Scaling::power ? 1 : 2;
  return has_zero_points ? 1 << words : words;
}

/// A tile of `narrow` has wgmmas for several heights, a `share` apart. The tallest tiles stop at about half their
/// height, since each further loop costs ptxas registers.
GEMMSMITH_SHARED int height_below(int height, int tile_rows, int share) {
  return tile_rows > 128 && 2 * height <= tile_rows + share ? 0 : height - share;
}

/// The bytes between rows of 64 sums that `narrow` leaves in shared memory. The padding spreads them over the banks.
constexpr int sums_pitch = (slab_rows + 4) * 4;

/// The chunk in which `hopper` quantizes, which is a whole number of blocks.
constexpr int quantized_columns = 128;

/// The size of the ring in which a scheduler passes tiles on.
constexpr int scheduled_tiles = 4;
constexpr int scheduled_tile_bytes = 48;

/// TMA clips a box only at the edge of a matrix, and a group may end anywhere. So a map of *windows* shows a tensor as
/// a batch of overlapping matrices of this many lines, one for each line. A load that starts above its window gets
/// zeros first. A store cannot start outside, so its windows end at their line, and it starts part of the way down.
constexpr int window_lines = 16;

/// A reduction across rows leaves one partial result for each *piece* of this many rows.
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
  /// Not in `hopper`: a thread's whole run of columns, in packets of 16 bytes.
  vector,
  /// Not in `hopper`: as `direct`, for a tensor whose columns are known to be adjacent.
  adjacent,
  /// Not in `hopper`: an input that has one value for all of a run.
  per_run,
  /// `map` only, with no memory: the result of the last output, which reduces rows that each lie in one warp.
  last_output,
  /// From here on, ports take shared memory.
  /// `hopper` only: one value per column, or per row, that spare warps put in shared memory.
  row_vector,
  column_vector,
  /// `hopper` only: through shared memory by TMA, for a row-major or a column-major tensor.
  staged,
  staged_transposed,
  /// `hopper` only: through shared memory by the warp's own copies, for a row-major tensor that TMA cannot address.
  shifted
};

}  // namespace gemmsmith::device
