#include "cuda/plan/common/split.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/costs.hpp"

namespace gemmsmith::cuda {
namespace {

/// It bounds the workspace and the library's counters. A GPU is full long before.
constexpr std::int64_t most_parts_in_all = 1024;

}  // namespace

Division divide_all(std::int64_t tiles, std::int64_t k_steps, int wanted) {
  const std::int64_t steps = ceil_div(k_steps, std::clamp<std::int64_t>(most_parts_in_all / tiles, 1, wanted));
  const auto parts = static_cast<int>(ceil_div(k_steps, steps));
  return parts > 1 ? Division{0, tiles, parts, parts, steps} : Division{.whole_tiles = tiles, .steps = k_steps};
}

Division divide_last_wave(std::int64_t tiles, int clusters, std::int64_t k_steps, int wanted) {
  const std::int64_t last = (tiles - 1) % clusters + 1;
  Division division = divide_all(last, k_steps, wanted);
  division.whole_tiles += tiles - last;
  const int long_parts = wanted - 1;
  const std::int64_t spare = clusters - last * long_parts;
  if (long_parts == 0 || spare <= 0 || spare >= last) return division;
  const std::int64_t each = ceil_div(last, spare);
  const std::int64_t rest = (k_steps - long_parts * each * steps_per_join) / (long_parts * each + 1);
  const std::int64_t steps = ceil_div(k_steps - rest, long_parts);
  if (rest < 1 || steps * long_parts >= k_steps) return division;
  return {tiles - last, last, wanted, long_parts, steps};
}

std::vector<int> likely_splits(double room, std::int64_t k_steps) {
  constexpr double least_steps = 2, most_splits = 256;
  const double most = std::clamp(static_cast<double>(k_steps) / least_steps, 2.0, most_splits);
  std::vector<int> counts;
  for (const double count : {room, room + 1, room * 3 / 4, room / 2, room / 4, 2 * room, 2.0, 3.0, 4.0, 8.0}) {
    const auto splits = static_cast<int>(std::clamp(count, 2.0, most));
    if (std::ranges::count(counts, splits) == 0 && splits <= std::max(2 * room, 2.0)) counts.push_back(splits);
  }
  return counts;
}

JoinWork join_work(int parts) {
  JoinWork work;
  for (; parts > 1; parts = static_cast<int>(ceil_div(parts, device::join_width)), ++work.rounds)
    work.reads += std::min<int>(parts, device::join_width) - 1;
  return work;
}

void apply(const Division& division, std::optional<int> sums_per_block, Step& step) {
  if (division.parts == 1) return;
  step.geometry.splits = {.whole_tiles = static_cast<device::u32>(division.whole_tiles),
                          .tiles = device::Divisor::of(division.split_tiles),
                          .parts = device::Divisor::of(division.parts),
                          .steps = static_cast<device::u32>(division.steps),
                          .long_parts = static_cast<device::u32>(division.long_parts)};
  step.geometry.order.count = division.whole_tiles + division.split_tiles * division.parts;
  if (!sums_per_block) return;
  const std::int64_t joined = division.split_tiles * step.shape.cluster;
  step.join = {static_cast<int>(joined * device::counters_per_tile(division.parts)),
               joined * division.parts * *sums_per_block * std::int64_t{sizeof(float)}};
}

int usable_splits(const problem::Product& product, int wanted) {
  return product.groups && product.groups->in_blocks ? 1 : divide_all(1, k_step_count(product), wanted).parts;
}

bool may_split(const problem::Product& product) {
  return !product.batch_invariant && !is_quantizing(product) && k_step_count(product) >= 8 &&
         usable_splits(product, 2) > 1;
}

}  // namespace gemmsmith::cuda
