#pragma once

// The `narrow` family: Hopper's kernel for weights of 4 or 8 bits beside a 16-bit A, which it decodes in registers.

#include "cuda/plan/common/split.hpp"
#include "cuda/plan/families.hpp"

namespace gemmsmith::cuda::narrow {

using device::Scaling;

constexpr int most_parts_in_cluster = 8;

/// The most shared memory that each of so many blocks on one SM can have.
constexpr int shared_bytes_for(int blocks) {
  constexpr int bytes_of_sm = 233472, reserved_per_block = 1024;
  return bytes_of_sm / blocks / 128 * 128 - reserved_per_block;
}

/// The tile of a name such as "narrow-64x128-c1x1-kcluster-g2-t2-k128-b2-s4". `fit` settles what is left open.
struct Config {
  int tile_rows = 0;
  int tile_columns = 0;
  /// The blocks side by side that share their rows of A.
  int cluster_columns = 1;
  /// Whether a split K's parts of one tile make up a cluster, and meet in its shared memory.
  bool joins_in_cluster = false;
  /// In such a cluster, the parts that each block sums at once, each with groups of its own.
  int k_groups = 1;
  /// And those that each group sums one after the other, and keeps apart. That is for batch invariance.
  int turns = 1;
  std::optional<int> stage_depth = {};
  std::optional<int> blocks_per_sm = {};
  std::optional<int> stages = {};

  int parts_per_block() const { return k_groups * turns; }
  int groups() const { return tile_columns / device::slab_rows * k_groups; }
  std::string name() const;
};

/// How B's scales and zero points lie, and what is done with them. See cuda/device/narrow/table.cuh.
struct Scales {
  bool each_k = false;
  /// What divides the length of all their blocks along the other axis, or 0 if they do not change along it.
  std::int64_t granule = 0;
  Scaling scaling = Scaling::none;
  /// What divides the length of all blocks whose scales are applied to sums, A's too, or 0 if none are.
  std::int64_t promoted_depth = 0;
};

/// Whether its lines run along K, or else across. None if TMA cannot address all of B in one of these ways.
std::optional<bool> is_b_k_major(const problem::Product& product);
/// None if the table cannot hold them, whatever the tile.
std::optional<Scales> scales_of(const problem::Product& product, int tile_rows = 128);
/// Takes a float16 A as two terms of bfloat16, where scaled weights need that range and cannot be promoted.
std::vector<Step> prepare_range(problem::Product& product, const Request& asked, const Target& target);

/// A config made to fit one product. Its source does not depend on the product's sizes.
struct Kernel {
  Config config;
  Scales scales;
  /// Whether tiles may sum only a part of K, and whether a block sums all the parts of one in turn.
  bool splits_k = false, sums_in_parts = false, holds_totals = false;
  int stage_depth = 0, blocks_per_sm = 0, stages = 0;
  int granule = 0, promoted_depth = 0, share_rows = 0, box_rows = 0, chunk_rows = 0;
  /// The rows that each tile of a dense product uses. The source does not depend on it.
  int height = 0;
  int launch_registers = 0, loader_registers = 0, math_registers = 0;
  /// Sizes and offsets in shared memory.
  int table_bytes = 0, step_bytes = 0, sums = 0, codebook = 0, tiles = 0, tile_barriers = 0, stage_barriers = 0;
  int shared_bytes = 0;

  int accumulators() const {
    return config.tile_rows / 2 * (config.turns + (promoted_depth > 0 ? 1 : 0) + (holds_totals ? 1 : 0));
  }
  std::int64_t k_steps(const problem::Product& product) const;
};

/// None if the config does not fit, and then `misfit`, if given, says why.
std::optional<Kernel> fit(const Config& config, const problem::Product& product, bool splits_k,
                          std::string_view* misfit = nullptr);

/// The parts in which a batch-invariant product sums K, whatever its rows and its config, and the k of each.
struct FixedParts {
  int count = 1;
  std::int64_t depth = 0;
};
FixedParts fixed_parts(const problem::Product& product);

/// How the kernel cuts K, if `wanted` parts are asked for.
Division division_of(const Kernel& kernel, const problem::Product& product, const Target& target, std::int64_t tiles,
                     int wanted);

/// With the height that is fastest for that, where its tile has a choice.
Kernel with_best_height(Kernel kernel, const problem::Product& product, const Target& target, int wanted);

Cost cost_of(const Kernel& kernel, const problem::Product& product, const Target& target, std::optional<int> splits);
Step make_step(const Kernel& fitted, const problem::Product& product, const Strategy& strategy, const Target& target);

}  // namespace gemmsmith::cuda::narrow
