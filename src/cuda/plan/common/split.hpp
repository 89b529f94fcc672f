#pragma once

// How K is split among blocks, which join their sums inside the kernel: see cuda/device/common/join.cuh.

#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// See `device::Splits`.
struct Division {
  std::int64_t whole_tiles = 0, split_tiles = 0;
  int parts = 1, long_parts = 1;
  std::int64_t steps = 0;
};

/// Cuts each of `tiles` into equal parts: `wanted`, or fewer if some would have no k step.
Division divide_all(std::int64_t tiles, std::int64_t k_steps, int wanted);

/// Cuts only the tiles of the last wave. If `clusters` can take all parts but one of each, that one is short, and the
/// clusters that are left over take several of those in the time of a long one.
Division divide_last_wave(std::int64_t tiles, int clusters, std::int64_t k_steps, int wanted);

/// The numbers of parts that are worth a look, where the GPU could hold all tiles `room` times.
std::vector<int> likely_splits(double room, std::int64_t k_steps);

/// How many rounds join so many parts in memory, and how many parts' sums the last to arrive reads in all of them.
struct JoinWork {
  int rounds = 0, reads = 0;
};
JoinWork join_work(int parts);

/// Has `step`, whose geometry numbers whole tiles, run the parts of `division`. Unless they meet in a cluster, each of
/// a tile's blocks needs room for `sums_per_block`.
void apply(const Division& division, std::optional<int> sums_per_block, Step& step);

/// Whether the planner should consider a split that was not asked for.
bool may_split(const problem::Product& product);

/// `wanted`, or fewer if some parts would have no k step.
int usable_splits(const problem::Product& product, int wanted);

}  // namespace gemmsmith::cuda
