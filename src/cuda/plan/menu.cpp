#include "cuda/plan/menu.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/arithmetic.hpp"
#include "cuda/plan/choice.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/split.hpp"

namespace gemmsmith::cuda {
namespace {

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
// Rows count weights here, and columns tokens.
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

/// Logarithms, so that their sum is that of a geometric mean.
using Times = std::array<double, std::size(ladder)>;

Times times_on_ladder(const CostModel& model, const problem::Product& product, bool transposed) {
  Times times{};
  Sizes sizes = sizes_of(product);
  for (std::size_t rung = 0; rung < times.size(); ++rung) {
    // The lowest two rungs stand for one token, which reaches only 4 or 8 experts.
    sizes.batch = product.groups ? std::min<std::int64_t>(product.batch[0], rung < 2 ? 4 << rung : INT64_MAX) : 1;
    (transposed ? sizes.columns : sizes.rows) = ladder[rung];
    times[rung] = std::log(model.microseconds(sizes));
  }
  return times;
}

double gain(const Times& best, const Times& times) {
  double sum = 0;
  for (std::size_t rung = 0; rung < times.size(); ++rung) sum += std::max(best[rung] - times[rung], 0.0);
  return sum;
}

struct Entry {
  Fitted fitted;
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

/// Starts with the last, which always stays, and keeps adding whichever helps most. As later ones may make an earlier
/// one needless, it then drops those that are missed least.
std::vector<Fitted> choose(const std::vector<Entry>& pool, int most) {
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
  std::vector<Fitted> menu;
  menu.reserve(chosen.size());
  for (const Entry* entry : chosen) menu.push_back(entry->fitted);
  return menu;
}

}  // namespace

problem::Product computed_by(const Config& config, bool splits, const problem::Product& product) {
  const problem::Product whole = config.swapped ? problem::transposed(product) : product;
  return splits ? partial_product(whole) : whole;
}

std::vector<Fitted> make_menu(const problem::Product& product, bool transposed, const Target& target,
                              std::optional<bool> splits) {
  std::vector<Entry> pool;
  const auto add = [&](std::span<const Config> configs, bool swapped, bool is_partial) {
    const problem::Product computed = computed_by({.swapped = swapped}, is_partial, product);
    for (Config config : configs) {
      config.swapped = swapped;
      config.elastic = swapped && config.tile_columns > device::least_elastic_columns;
      std::optional<Fitted> fitted =
          target.clusters_of(config.cluster_size()) > 0 ? fit(config, computed) : std::nullopt;
      if (!fitted) continue;
      fitted->kernel.splits = is_partial;
      pool.push_back({*fitted, times_on_ladder(CostModel(*fitted, computed, target), computed, transposed != swapped)});
    }
  };
  if (splits.value_or(may_split(product))) add(splitting_candidates, false, true);
  if (splits != true) {
    if (can_swap(product) && !transposed && !product.groups && !promotes(product) && !product.is_sparse())
      add(swapped_candidates, true, false);
    add(candidates_for(product), false, false);
  }
  // Narrow weights leave a place to the `thin` kernel.
  return pool.empty() ? std::vector<Fitted>() : choose(pool, menu_size - (expands(product) ? 1 : 0));
}

}  // namespace gemmsmith::cuda
