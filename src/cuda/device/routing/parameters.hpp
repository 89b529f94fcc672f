#pragma once

// The arguments of the `route`, `sort_by_expert`, `sort_few_slots` and `scatter` kernels.

#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

/// A tensor as a list of lines, which are numbered in row-major order over any number of axes.
struct Lines {
  static constexpr int max_axes = 8;
  void* data;
  /// The stride between the elements of one line.
  i64 step;
  /// The innermost axis is first. There is at least one.
  int axes;
  u32 sizes[max_axes];
  i64 strides[max_axes];
};

/// A warp takes one token, and has one of an SM's four schedulers to itself.
constexpr int route_threads = 128;

/// What a token's weights are divided by the sum of.
enum class SumOver : int { none, chosen, all };
/// What a chosen logit becomes before that.
enum class RouteTerm : int { logit, exponential, sigmoid };
/// It is added to their sum, as DeepSeek does, so that sigmoids which have all vanished give 0.
constexpr float least_sum_of_sigmoids = 1e-20F;

struct RouteParameters {
  /// Each has a line per token.
  Lines logits, ids, weights;
  u32 tokens, experts, top_k;
  RouteTerm term;
  SumOver sum_over;
  float scale;

  // Only a kernel that is `steered` reads these. `bias` may be null, and without groups there is one.
  const float* bias;
  i64 bias_step;
  u32 groups, top_groups, group_size;
  /// Whether they are the softmax of all logits.
  bool scores_are_shares;
};

/// Up to this many slots are sorted by `sort_few_slots`, with a thread for each slot and for each offset.
constexpr int few_slots = 256;
constexpr int few_slots_threads = 128;

constexpr int sort_threads = 512;
constexpr int sort_warps = sort_threads / warp_size;

/// Skipped slots sort as expert `experts`. A block takes one chunk of the slots and one range of the experts, and
/// counts in bins: the first for all experts before its range, and then one for each of its own.
struct SortParameters {
  /// Each has a line per element. `slots.data` may be null.
  Lines ids, rows, offsets, tokens, slots;
  /// (ranges, chunks, bins). With one chunk there is none.
  u32* counts;
  u32 slot_count, top_k, experts;
  /// `bins` is at most `sort_threads`.
  u32 chunks, bins;
  /// The slots of one warp.
  u32 run;
  /// Set in the launch that fills `counts`.
  bool only_counts;
};

constexpr int scatter_threads = 256;
/// The most rows of the output that one block takes.
constexpr int scatter_most_rows = 512;

struct ScatterParameters {
  /// An index for each slot, into the rows of `out`.
  Indices rows;
  /// A matrix with a row for every `top_k` slots.
  const void* terms;
  i64 term_row_stride, term_column_stride;
  /// One for each slot, or null.
  const float* weights;
  /// Row-major.
  void* out;
  /// Workspace: for each slot, the next one in its list.
  u32* next;
  u32 slots, top_k, columns, rows_per_block;
};

constexpr int put_threads = 256;

/// See `problem::Put`.
struct PutParameters {
  const u16* values;
  const u32* columns;
  u16* out;
  i64 row_stride;
  u32 rows, width;
};

}  // namespace gemmsmith::device
