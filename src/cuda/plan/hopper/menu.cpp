#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/hopper/cost.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

constexpr int menu_size = 12;
constexpr bool coop = false;
constexpr bool ping_pong = true;

// The last of each list is the smallest, which is where an epilogue that spills ends up.
// clang-format off
constexpr Config candidates[] = {
    {coop, 256, 208, 1, 2}, {coop, 256, 192, 1, 2}, {coop, 256, 176, 1, 2}, {coop, 256, 160, 1, 2},
    {coop, 256, 128, 1, 2}, {coop, 128, 256, 2, 1}, {coop, 128, 224, 2, 1}, {coop, 128, 192, 2, 1},
    {coop, 128, 160, 2, 1}, {coop, 128, 128, 2, 1}, {coop, 128, 128, 1, 1}, {coop, 128, 96, 2, 1},
    {coop, 128, 64, 2, 1}, {coop, 128, 48, 1, 1},
    {ping_pong, 128, 192, 2, 1}, {ping_pong, 128, 192, 1, 2}, {ping_pong, 128, 192, 1, 1},
    {ping_pong, 128, 160, 2, 1}, {ping_pong, 128, 128, 2, 1},
    {ping_pong, 64, 32, 1, 2}, {ping_pong, 64, 64, 2, 1}, {ping_pong, 64, 128, 1, 2}, {coop, 128, 160, 1, 2},
    {ping_pong, 64, 112, 1, 1}, {ping_pong, 64, 112, 2, 1}, {ping_pong, 192, 64, 2, 1}, {ping_pong, 192, 96, 1, 1},
    {ping_pong, 64, 256, 1, 1}, {ping_pong, 64, 192, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// Groups are padded to the height of a cluster, so most of these have theirs along N. Tall tiles keep a group's last
// rows from having a tile to themselves.
constexpr Config ragged_candidates[] = {
    {coop, 256, 192, 1, 2}, {coop, 256, 160, 1, 2}, {coop, 256, 128, 1, 2},
    {coop, 128, 256, 1, 2}, {coop, 128, 256, 2, 1}, {coop, 128, 256, 1, 1}, {coop, 128, 128, 1, 2}, {coop, 128, 128, 1, 1},
    {ping_pong, 192, 128, 1, 2}, {ping_pong, 128, 192, 2, 1}, {ping_pong, 128, 128, 2, 1},
    {ping_pong, 64, 256, 1, 1}, {ping_pong, 64, 192, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 96, 1, 1},
    {ping_pong, 64, 64, 1, 1}};
// In ping-pong, nothing uses the tensor cores while sums are promoted, so it is only for few rows. The first
// line is slow on ragged rows.
constexpr Config promoting_candidates[] = {
    {coop, 128, 192, 2, 1}, {coop, 128, 160, 2, 1},
    {coop, 128, 256, 2, 1}, {coop, 128, 256, 1, 2}, {coop, 128, 256, 1, 1}, {coop, 128, 128, 2, 1},
    {coop, 128, 128, 1, 2}, {coop, 128, 128, 1, 1}, {coop, 128, 96, 2, 1}, {coop, 128, 64, 2, 1},
    {coop, 128, 64, 1, 2}, {coop, 128, 96, 1, 2}, {ping_pong, 64, 32, 1, 2}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// Each block expands B for itself, so tall tiles do least of that.
constexpr Config expanding_candidates[] = {
    {coop, 256, 128, 1, 2}, {coop, 256, 128, 1, 1}, {coop, 128, 128, 1, 2}, {coop, 128, 128, 1, 1}, {coop, 128, 64, 1, 2},
    {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// For the values of M that tiles of 64 or 128 rows cannot spread over whole waves. The wide ones are elastic.
constexpr Config swapped_candidates[] = {
    {ping_pong, 64, 96, 1, 2}, {coop, 128, 96, 1, 2}, {coop, 128, 256, 1, 2}, {coop, 256, 208, 1, 2}};
// A sparse operand is the kernel's A, so here a tile's rows count weights, and its columns tokens.
constexpr Config sparse_candidates[] = {
    {coop, 256, 192, 2, 1}, {coop, 256, 160, 2, 1}, {coop, 256, 128, 2, 1}, {coop, 128, 256, 2, 1}, {coop, 128, 192, 2, 1},
    {coop, 128, 128, 2, 1}, {coop, 128, 128, 1, 1}, {coop, 128, 64, 2, 1}, {coop, 128, 32, 1, 1},
    {coop, 128, 16, 1, 1}, {ping_pong, 64, 16, 1, 1}, {ping_pong, 64, 64, 1, 1}};
constexpr Config splitting_candidates[] = {
    {coop, 128, 256, 1, 1}, {coop, 128, 128, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// clang-format on

std::span<const Config> candidates_for(const problem::Product& product) {
  const bool has_ragged_rows = product.is_ragged(problem::Groups::Axis::rows);
  if (product.is_sparse()) return sparse_candidates;
  if (expands(product)) return expanding_candidates;
  if (promotes(product)) return std::span(promoting_candidates).subspan(has_ragged_rows ? 2 : 0);
  return has_ragged_rows ? std::span<const Config>(ragged_candidates) : candidates;
}

/// The values of M that a menu should serve well.
constexpr std::int64_t ladder[] = {1,    2,    16,   32,   64,   128,  192,  256,   384,   512,  544,
                                   576,  608,  640,  768,  832,  1024, 1088, 1280,  1344,  1536, 1600,
                                   2048, 2560, 3072, 4096, 5120, 6144, 8192, 12288, 16384, 65536};

/// A time for each M of the ladder, as a logarithm, so that sums of them compare geometric means.
using Times = std::array<double, std::size(ladder)>;

Times times_on_ladder(const CostModel& model, const Oriented& computes) {
  const problem::Product& product = computes.product;
  // A sparse operand is the weight, and so M counts the other one's columns.
  const bool is_m_columns = computes.orientation != Orientation::plain || product.is_sparse();
  Times times{};
  Sizes sizes = sizes_of(product);
  for (std::size_t rung = 0; rung < times.size(); ++rung) {
    // The lowest two rungs stand for one token, which reaches only 4 or 8 experts.
    sizes.batch = product.groups ? std::min<std::int64_t>(product.batch[0], rung < 2 ? 4 << rung : INT64_MAX) : 1;
    (is_m_columns ? sizes.columns : sizes.rows) = ladder[rung];
    times[rung] = std::log(model.cost(sizes).microseconds);
  }
  return times;
}

double gain(const Times& best, const Times& times) {
  double sum = 0;
  for (std::size_t rung = 0; rung < times.size(); ++rung) sum += std::max(best[rung] - times[rung], 0.0);
  return sum;
}

struct Entry {
  Kernel kernel;
  Times times;
};

/// The least times of `entries`, with one of them left out.
Times best_of(const std::vector<const Entry*>& entries, const Entry* left_out) {
  Times best = entries.front()->times;
  for (const Entry* entry : entries) {
    if (entry == left_out) continue;
    std::ranges::transform(best, entry->times, best.begin(), [](double a, double b) { return std::min(a, b); });
  }
  return best;
}

/// Picks up to `most` entries. It starts with the pool's last, which always stays, and keeps adding whichever helps
/// most. As later ones may make an earlier one needless, it then drops those that are missed least.
std::vector<const Entry*> choose(const std::vector<Entry>& pool, int most) {
  std::vector<const Entry*> chosen = {&pool.back()};
  while (std::ssize(chosen) < most + most / 2) {
    const Times best = best_of(chosen, nullptr);
    const Entry& next =
        *std::ranges::max_element(pool, {}, [&](const Entry& entry) { return gain(best, entry.times); });
    if (gain(best, next.times) == 0) break;
    chosen.push_back(&next);
  }
  while (std::ssize(chosen) > most) {
    const auto loss = [&](const Entry* entry) { return gain(best_of(chosen, entry), entry->times); };
    chosen.erase(std::ranges::min_element(chosen.begin() + 1, chosen.end(), {}, loss));
  }
  return chosen;
}

}  // namespace

Choice choice_of(const Kernel& kernel, const Oriented& computes, const Target& target) {
  const Cost cost = CostModel(kernel, computes.product, target).cost(sizes_of(computes.product));
  return {kernel.config.name(), computes, kernel.config.accumulators(), cost,
          [=](const problem::Product& product, const Strategy& strategy) {
            return make_step(kernel, product, strategy, target);
          }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<bool> splits_k) {
  const problem::Product& product = given.product;
  const bool may_swap = can_swap(product) && given.orientation == Orientation::plain && !product.groups &&
                        !promotes(product) && !product.is_sparse();
  const Oriented swapped = may_swap ? given.transposed(Orientation::swapped_tile) : Oriented();
  std::vector<Entry> pool;
  const auto add = [&](std::span<const Config> configs, bool swaps, bool splits) {
    const Oriented& computes = swaps ? swapped : given;
    for (Config config : configs) {
      if (target.clusters_of(config.cluster_size()) == 0) continue;
      config.swapped = swaps;
      config.elastic = swaps && config.tile_columns > device::least_elastic_columns;
      if (const std::optional<Kernel> kernel = fit(config, computes.product, splits))
        pool.push_back({*kernel, times_on_ladder(CostModel(*kernel, computes.product, target), computes)});
    }
  };
  if (splits_k.value_or(may_split(product))) add(splitting_candidates, false, true);
  if (splits_k != true && may_swap) add(swapped_candidates, true, false);
  if (splits_k != true) add(candidates_for(product), false, false);
  if (pool.empty()) return {};
  std::vector<Choice> choices;
  // Narrow weights leave a place to the `thin` kernel.
  for (const Entry* entry : choose(pool, menu_size - (expands(product) ? 1 : 0)))
    choices.push_back(choice_of(entry->kernel, entry->kernel.config.swapped ? swapped : given, target));
  return choices;
}

}  // namespace gemmsmith::cuda::hopper
