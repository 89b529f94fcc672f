#pragma once

// The constants of all cost models, and the numbers of rows at which plans change. They were measured on an H100 SXM,
// and are microseconds or factors. Costs are meant to rank configs, also across families, and not to predict times.

#include <cstdint>

namespace gemmsmith::cuda {

/// "Rows" are tokens: M, or the mean of a ragged product's groups.
namespace rows_limit {
constexpr int thin = 48;                  // Up to here `thin` contends for narrow weights, and is tuned for any.
constexpr int thin_per_group = 32;        // It contends only up to here under ragged rows.
constexpr int thin_beside_narrow = 8;     // And only up to here against `narrow`.
constexpr int unfused_quantize = 16;      // Up to here a tile as wide as a quantized block would leave most SMs idle.
constexpr int equal_groups = 32;          // Up to here each group is one tile, and all take the same time.
constexpr int weight_stream = 128;        // Up to here `hopper`'s time is that of reading the weights.
constexpr int evict_weights = 32;         // Up to here weights are marked to leave the L2 cache first.
constexpr int prefetch_weights = 512;     // Up to here `hopper` prefetches weights before the previous kernel ends.
constexpr int prefetch_as_a = 2048;       // The limit for that where the weights are the kernel's A.
constexpr int widen_sparse_fp8 = 256;     // From here on `portable` gains more from large tiles than from fp8.
constexpr int promote_four_bits = 16;     // Tiles of `narrow` up to here apply the scales of 4-bit groups to sums.
constexpr int gather_beside_narrow = 64;  // Up to here `narrow` gathers A in its loader.
constexpr int verified = 128;             // From here on a form that `gemmsmith verify` has proven is the default.
}  // namespace rows_limit

constexpr double memory_bytes_per_microsecond = 3.33e6;
constexpr double copied_bytes_per_microsecond = 2.3e6;
constexpr double launch_latency = 1.5;
/// About how many k steps a block could do in the time that it takes to leave a part's sums to another.
constexpr int steps_per_join = 5;

namespace hopper {
/// What timings of dense 16-bit products determine. benchmarks/fit_costs.cpp fits them, and reports the model's regret.
struct Costs {
  /// For each element of a tile and each k step: where the tensor cores are the limit, and where shared memory is.
  double tensor_per_element = 1.64e-5;
  double shared_per_element = 1.17e-5;
  double shared_columns_of_a = 26.7;  // A wgmma's read of A costs as much as this many columns of B.
  double throttle_at_full_load = 0.0748;
  /// More of it for the power that reading A takes, at a wgmma of 128 columns, and for each line that L2 delivers.
  double throttle_for_a = 0.0316;
  double throttle_per_line = 1.03e-4;
  double step_latency = 0.0997;
  /// How fast one SM takes in a k step's operands.
  double sm_per_step = 0.0202;
  double sm_per_line = 6.28e-4;
  double multicast_per_line = 1.88e-3;  // A block receives a shared operand no faster than this.
  double l2_per_line = 7.52e-6;
  double partial_tile_factor = 1.12;
  double per_sum = 1.34e-3;  // Of a thread, whatever the epilogue.
  double per_instruction = 1.39e-3;
  double store_per_byte = 2.17e-5;
  double load_per_byte = 3.33e-5;
  double short_line_per_byte = 1.53e-5;  // Added where a staged line has only 32 bytes, and so takes more requests.
  /// What ping-pong cannot hide of an epilogue, which shares power, issue slots and memory with the other product.
  double unhidden_instructions = 0.562;
  double unhidden_store_per_byte = 7.42e-6;
  double unhidden_load_per_byte = 2.34e-5;
  double reread_share = 0.563;   // The share of an operand that L2 fetches twice if many clusters read it.
  double narrow_reads = 0.0482;  // Memory is this much slower where it is read in runs of 128 bytes.
  double second_tile = 0.219;    // Once, if any block has more than one.
  double tile_latency = 0.255;
  double cluster_launch = 0.0851;
  double fill_per_line = 2.07e-3;
  double swap_of_few_rows = 1.05;
  double elastic_start = 0.392;
  double swap_in_waves = 1.01;
  /// What a stream of weights takes beyond reading them. It takes nearly all SMs to keep memory busy, so the first two
  /// scale the share that is idle.
  double idle_in_only_wave = 0.439;
  double idle_in_last_wave = 0.314;
  double unhidden_compute = 0.0373;
  /// Joining the parts of K in memory: for each round, and for each sum that is stored, or read from another part.
  double join_round = 2.68;
  double join_store = 3.49e-5;
  double join_read = 2.81e-5;
  /// The same in a cluster.
  double cluster_join = 0.14;
  double cluster_part = 0.0453;
  double cluster_send = 1.53e-4;
  double cluster_read = 6.19e-6;
};
inline constexpr Costs h100_costs;

// These are set from sweeps of the features that they name.
constexpr double reference_sms = 132;
constexpr double split_margin = 1.01;  // A smaller gain is not worth a workspace.
constexpr double promoted_step_latency = 0.16, scaled_step_latency = 0.17, sparse_step_latency = 0.2;
/// A k step of float32 terms, which is 12 wgmmas in place of 4, and what a group does between two of its own.
constexpr double terms_slowness = 3, terms_step_latency = 0.3;
constexpr double gather_per_line = 7e-4;
constexpr double ragged_in_three_stages = 1.05;  // A group's short tiles take less time than a load does.
/// Where a k step has one wgmma, so that its fixed costs are not shared between two.
constexpr double one_promotion_per_step = 1.15, one_sparse_slab = 1.05;
/// The requests for the same bytes, where lines straddle cache lines or sectors, and where they are short.
constexpr double pitch_of_32_bytes = 1.32, pitch_of_16_bytes = 2.35, line_of_64_bytes = 1.6, line_of_32_bytes = 3.45;
/// The last three of `Costs` and the start of a second tile, for ragged rows.
struct StreamCost {
  double idle_in_only_wave, idle_in_last_wave, unhidden_compute, second_tile;
};
constexpr StreamCost grouped_stream{0.4, 0.15, 0.01, 0.3};
constexpr int few_groups = 8;
}  // namespace hopper

/// For one SM. Other GPUs are taken to differ only in their SMs' number, shared memory and tensor cores.
namespace portable {
constexpr double tensor_per_element = 2.9e-5;  // For each element of a tile and each k step.
constexpr double consumer_gpu_slowness = 2.5, tf32x3_slowness = 3.5;
constexpr double shared_per_line = 5e-4, l2_per_line = 1.7e-3, expand_per_column = 1.5e-3, finish_per_element = 1.3e-4;
constexpr double join_round = 2.5, join_per_sum = 5e-5;
constexpr double start_latency = 2, tile_latency = 2, step_latency = 0.12, memory_latency = 0.95;
/// What is not hidden of the lesser of shared memory and the tensor cores, and of compute under memory.
constexpr double unhidden_in_step = 0.25, unhidden_compute = 0.05;
}  // namespace portable

/// No Blackwell has been timed. These follow from a B200's published rate and an H100's L2 cache, for each k step.
namespace blackwell {
constexpr double tensor_per_column = 1.1e-3, l2_per_line = 1e-3, finish_per_column = 8e-3, start_latency = 2;
}  // namespace blackwell

namespace narrow {
// These are a fit to sweeps of the menu over 113 shapes, in int4, MXFP4, int8 and fp8.
/// For one group and one slice: in the tensor cores for each row, and to scale a row's sums, were that done for each k.
constexpr double per_row = 2.91e-4, per_promoted_row = 3.61e-3;
/// To decode it, to multiply it by one factor, and to bring it into fragment order.
constexpr double decode_int4 = 0.0154, decode_other = 0.0206, decode_float8 = 0.0257;
constexpr double decode_factor = 0.00277, decode_plain_order = 0.008;
/// What a group that has the SM to itself waits for beside decoding, and its share of the tensor cores' time.
constexpr double group_latency = 0.00747, unhidden_tensor = 0.585;
/// For each microsecond. A's rows come faster where two blocks share them.
constexpr double bytes_per_sm = 1.09e5, multicast_share = 0.82, streamed_bytes = 3.04e6;
/// The factors for weights that several lines of tiles read, and for each row of a stage that stays empty.
constexpr double rereading = 1.39, per_empty_row = 0.00135;
constexpr double start_latency = 1.6, per_byte_of_first_stage = 1.04e-5, per_step = 0.0267;
constexpr double per_sum = 5e-5;
/// Joining parts of K, and leaving totals in the workspace. The last of each line are multiples of `per_sum`.
constexpr double cluster_join = 1.31, cluster_part = 0.0608, cluster_read = 4.8;
constexpr double memory_join = 1.52, memory_read = 1.15;
constexpr double parking = 2;
/// What a block prefetches of each of its columns before the previous kernel has finished.
constexpr int early_line_bytes = 256;
}  // namespace narrow

namespace thin {
constexpr double start_latency = 2;
/// For each microsecond.
constexpr double bytes_per_warp = 6e3, l2_bytes = 6e6, expanded_per_sm = 5e4, multiply_adds_per_sm = 1e5;
}  // namespace thin

/// The time of a kernel. If it splits K, that is with the number of parts that was asked for, or the best.
struct Cost {
  double microseconds = 0;
  int splits = 1;
};

/// The time of `map` steps that write this much of the operands.
inline double copy_microseconds(std::size_t steps, std::int64_t bytes) {
  return 2 * launch_latency * static_cast<double>(steps) + static_cast<double>(bytes) / copied_bytes_per_microsecond;
}

}  // namespace gemmsmith::cuda
