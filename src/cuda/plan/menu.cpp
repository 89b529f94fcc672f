#include "cuda/plan/menu.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/arithmetic.hpp"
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
    {ping_pong, 64, 32, 1, 2}, {ping_pong, 64, 64, 2, 1}, {ping_pong, 64, 128, 2, 1}, {coop, 128, 160, 1, 2},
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
constexpr Config splitting_candidates[] = {
    {coop, 128, 256, 1, 1}, {coop, 128, 128, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// clang-format on

std::span<const Config> candidates_for(const problem::Product& product) {
  const bool has_ragged_rows = product.is_ragged(problem::Groups::Axis::rows);
  if (expands(product)) return expanding_candidates;
  if (promotes(product)) return std::span(promoting_candidates).subspan(has_ragged_rows ? 2 : 0);
  return has_ragged_rows ? std::span<const Config>(ragged_candidates) : candidates;
}

/// The values of M that a menu should serve well.
constexpr std::int64_t ladder[] = {32,   64,   128,  192,  256,  384,  512,  640,  768,   1024,  1280,
                                   1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192, 12288, 16384, 65536};

/// Logarithms, so that their sum is that of a geometric mean.
using Times = std::array<double, std::size(ladder)>;

Times times_on_ladder(const CostModel& model, const problem::Product& product, bool transposed) {
  Times times{};
  Sizes sizes = sizes_of(product);
  sizes.batch = product.groups ? product.batch[0] : 1;
  for (std::size_t rung = 0; rung < times.size(); ++rung) {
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

}  // namespace

std::vector<Fitted> make_menu(const problem::Product& product, bool transposed, const Target& target,
                              std::optional<bool> splits) {
  std::vector<std::pair<Fitted, Times>> pool;
  const auto add = [&](std::span<const Config> configs, const problem::Product& computed, bool is_partial) {
    for (const Config& config : configs) {
      std::optional<Fitted> fitted =
          target.clusters_of(config.cluster_size()) > 0 ? fit(config, computed) : std::nullopt;
      if (!fitted) continue;
      fitted->kernel.splits = is_partial;
      pool.emplace_back(*fitted, times_on_ladder(CostModel(*fitted, computed, target), computed, transposed));
    }
  };
  if (splits.value_or(!product.batch_invariant && !is_quantizing(product) && step_count(product) >= 8))
    add(splitting_candidates, partial_product(product), true);
  if (splits != true) add(candidates_for(product), product, false);
  if (pool.empty()) return {};
  // Start with the smallest, then keep adding whichever helps most.
  std::vector<Fitted> menu = {pool.back().first};
  Times best = pool.back().second;
  while (std::ssize(menu) < menu_size) {
    const auto& [fitted, times] =
        *std::ranges::max_element(pool, {}, [&](const auto& entry) { return gain(best, entry.second); });
    if (gain(best, times) == 0) break;
    menu.push_back(fitted);
    std::ranges::transform(best, times, best.begin(), [](double a, double b) { return std::min(a, b); });
  }
  return menu;
}

}  // namespace gemmsmith::cuda
