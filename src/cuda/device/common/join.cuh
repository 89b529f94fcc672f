#pragma once

// Joins the parts of a split K through the workspace, inside the kernel that multiplies.
//
// Each part stores its sums and counts itself in. The last to arrive adds the others' sums, in an order that does not
// depend on who that is, and goes on to the epilogue. So no block needs another to have started. More than
// `join_width` parts are joined in groups, and the groups in turn.

#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

template <class Sum>
struct alignas(16) FourSums {
  Sum at[4];
};

/// One team's counter of arrivals: 4 bits of a word that it shares with the other teams of its tile.
struct Arrivals {
  u32* word;
  u32 shift;

  GEMMSMITH_DEVICE u32 read() const {
    u32 seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    return seen >> shift & 15;
  }
  /// Returns how many came before.
  GEMMSMITH_DEVICE u32 arrive() const {
    u32 seen;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(seen) : "l"(word), "r"(1 << shift) : "memory");
    return seen >> shift & 15;
  }
  /// Leaves it at zero for the next launch.
  GEMMSMITH_DEVICE void reset(u32 count) const { atomicSub(word, count << shift); }
};

/// A *team* of threads joins its share of a tile by itself. It has
/// - `index`, below 8, and `thread`, its thread's place among all the `threads` that hold the tile;
/// - `agree(test)`, which synchronises the team, has one of its threads call `test`, and gives all of them the result;
/// - `for_each(visit)`, which calls `visit(place, sum)` for every fourth of a thread's `count` sums that matter.
///
/// Returns whether this team now has the whole sums.
template <class Sum, class Team>
GEMMSMITH_DEVICE bool join_in_memory(const Splits& splits, const Tile& tile, const Team& team) {
  const u32 parts = splits.parts.value;
  const auto sums_of = [&](u32 part) {
    constexpr u64 per_part = Team::threads * Team::count / 4;
    return static_cast<FourSums<Sum>*>(splits.sums) + (tile.joined * parts + part) * per_part + team.thread;
  };
  u32 part = tile.split;
#pragma unroll 1
  for (u32 stride = 1, level = 0; stride < parts; stride *= join_width, ++level) {
    const u32 first = part & (0 - stride * join_width);
    const u32 size = min(divide_up(parts - first, stride), join_width);
    // The sum starts at the leader, which spreads the reading over the tile's blocks.
    const u32 leader = team.index % min(size, splits.long_parts);
    const u32 place = ((part - first) / stride + size - leader) % size;
    const Arrivals arrivals{splits.arrivals + tile.joined * counters_per_tile(parts) + first / join_width * 3 + level,
                            4 * team.index};
    // A leader that finds the others done, or soon done, need not store its own sums.
    const bool is_awaited = place == 0 && team.agree([&] {
      u32 polls = 0;
      while (arrivals.read() != size - 1) {
        if (++polls > splits.patience) return false;
      }
      arrivals.reset(size - 1);
      return true;
    });
    if (!is_awaited) {
      FourSums<Sum>* own = sums_of(part);
      team.for_each([&](int i, Sum* sum) { own[i / 4 * Team::threads] = {sum[0], sum[1], sum[2], sum[3]}; });
      const bool is_last = team.agree([&] {
        if (arrivals.arrive() != size - 1) return false;
        arrivals.reset(size);
        return true;
      });
      if (!is_last) return false;
    }
    // The first two terms of a sum commute. A later part starts afresh, and reads its own sums in their turn.
    if (place > 1) team.for_each([](int, Sum* sum) { sum[0] = sum[1] = sum[2] = sum[3] = -Sum(0); });
#pragma unroll 1
    for (u32 term = 0; term < size; ++term) {
      if (term == place && place <= 1) continue;
      const FourSums<Sum>* other = sums_of(first + (leader + term) % size * stride);
      team.for_each([&](int i, Sum* sum) {
        const uint4 words = __ldcg(reinterpret_cast<const uint4*>(other + i / 4 * Team::threads));
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] += reinterpret_cast<const Sum*>(&words)[j];
      });
    }
    part = first;
  }
  return true;
}

}  // namespace gemmsmith::device
