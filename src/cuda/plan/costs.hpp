#pragma once

namespace gemmsmith::cuda {

/// The constants of `CostModel` that timings of dense 16-bit products determine, in microseconds or as factors.
/// benchmarks/fit_costs.cpp fits them, and reports the model's regret.
struct Costs {
  double tensor_per_element = 1.54e-5;  // Of a tile, per k step.
  double shared_per_element = 1.33e-5;  // Likewise, where reading A and B from shared memory is the limit.
  double shared_columns_of_a = 26;
  double throttle_at_full_load = 0.194;
  double step_latency = 0.12;
  double sm_per_line = 5.17e-4;
  double multicast_per_line = 1.9e-3;  // A block receives a shared operand no faster than this.
  double l2_per_line = 8.46e-6;
  double partial_tile_factor = 1.17;
  double per_instruction = 7.0e-4;
  double store_per_byte = 2.43e-5;
  double load_per_byte = 3.33e-5;
  double short_line_per_byte = 2e-5;  // More, for the requests of a staged line of 32 bytes.
  /// What ping-pong cannot hide of an epilogue, which shares power, issue slots and memory with the other product.
  double unhidden_instructions = 0.65;
  double unhidden_store_per_byte = 1.27e-5;
  double unhidden_load_per_byte = 2.34e-5;
  double reread_share = 0.24;  // Of an operand that many clusters read, what L2 fetches more than once.
  double cluster_launch = 0.4;
  double fill_per_line = 4.05e-3;
  double swap_of_few_rows = 1.2;
  double swap_in_waves = 1.02;
  /// What a stream of weights takes beyond reading them. It takes nearly all SMs to keep memory busy, so the first two
  /// scale the share that is idle.
  double idle_in_only_wave = 0.1;
  double idle_in_last_wave = 0.4;
  double unhidden_compute = 0.03;
};

inline constexpr Costs h100_costs;

}  // namespace gemmsmith::cuda
