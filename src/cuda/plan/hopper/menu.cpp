#include <algorithm>
#include <cmath>
#include <span>

#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/hopper/ladder.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

constexpr int menu_size = 16;
constexpr bool coop = false;
constexpr bool ping_pong = true;

// The last of each list is the smallest, which is where an epilogue that spills ends up.
// clang-format off
constexpr Config candidates[] = {
    {coop, 256, 208, 1, 2}, {coop, 256, 192, 1, 2}, {coop, 256, 176, 1, 2}, {coop, 256, 160, 1, 2}, {coop, 256, 128, 1, 2},
    {coop, 128, 256, 2, 1}, {coop, 128, 256, 1, 1}, {coop, 128, 224, 2, 1}, {coop, 128, 208, 1, 1}, {coop, 128, 192, 2, 1},
    {coop, 128, 192, 1, 1}, {coop, 128, 160, 2, 1}, {coop, 128, 160, 1, 2}, {coop, 128, 144, 2, 1}, {coop, 128, 128, 2, 1},
    {coop, 128, 128, 1, 2}, {coop, 128, 128, 1, 1}, {coop, 128, 96, 2, 1}, {coop, 128, 64, 2, 1}, {coop, 128, 64, 1, 1},
    {coop, 128, 48, 2, 1}, {coop, 128, 48, 1, 1},
    {ping_pong, 192, 128, 1, 2}, {ping_pong, 192, 112, 2, 1}, {ping_pong, 192, 96, 2, 1}, {ping_pong, 192, 96, 1, 1},
    {ping_pong, 192, 64, 2, 1}, {ping_pong, 128, 192, 2, 1}, {ping_pong, 128, 192, 1, 2}, {ping_pong, 128, 192, 1, 1},
    {ping_pong, 128, 160, 2, 1}, {ping_pong, 128, 128, 2, 1},
    {ping_pong, 64, 256, 1, 1}, {ping_pong, 64, 192, 1, 1}, {ping_pong, 64, 128, 1, 2}, {ping_pong, 64, 128, 1, 1},
    {ping_pong, 64, 112, 2, 1}, {ping_pong, 64, 112, 1, 1}, {ping_pong, 64, 96, 2, 1}, {ping_pong, 64, 96, 1, 1},
    {ping_pong, 64, 80, 1, 1}, {ping_pong, 64, 64, 2, 1}, {ping_pong, 64, 64, 1, 2}, {ping_pong, 64, 48, 1, 1},
    {ping_pong, 64, 32, 1, 2}, {ping_pong, 64, 32, 1, 1}, {ping_pong, 64, 16, 1, 1}, {ping_pong, 64, 64, 1, 1}};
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
    {coop, 128, 64, 1, 2}, {coop, 128, 96, 1, 2}, {ping_pong, 128, 128, 1, 2}, {ping_pong, 64, 32, 1, 2},
    {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// For the values of M that tiles of 64 or 128 rows cannot spread over whole waves.
constexpr Config elastic_candidates[] = {
    {coop, 256, 208, 1, 2}, {coop, 128, 256, 1, 2}, {coop, 128, 256, 1, 1}, {ping_pong, 192, 128, 1, 2},
    {ping_pong, 128, 192, 1, 2}, {ping_pong, 64, 256, 1, 2}, {ping_pong, 64, 64, 1, 1}};
// For the fewest rows, whole or joined in a cluster.
constexpr Config swapped_candidates[] = {{coop, 128, 16, 1, 1}, {ping_pong, 64, 16, 1, 1}};
// A sparse operand is the kernel's A, so here a tile's rows count weights, and its columns tokens.
constexpr Config sparse_candidates[] = {
    {coop, 256, 192, 2, 1}, {coop, 256, 160, 2, 1}, {coop, 256, 128, 2, 1}, {coop, 128, 256, 2, 1}, {coop, 128, 192, 2, 1},
    {coop, 128, 128, 2, 1}, {coop, 128, 128, 1, 1}, {coop, 128, 64, 2, 1}, {coop, 128, 32, 1, 1},
    {coop, 128, 16, 1, 1}, {ping_pong, 64, 16, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// A thread holds its sums twice, and the terms of A.
constexpr Config term_candidates[] = {
    {coop, 128, 128, 2, 1}, {coop, 128, 128, 1, 1}, {coop, 128, 96, 2, 1}, {coop, 128, 64, 1, 1}, {coop, 128, 32, 1, 1},
    {coop, 128, 16, 1, 1}, {ping_pong, 64, 32, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// These join the parts of a split K in memory, and the next in a cluster.
constexpr Config splitting_candidates[] = {
    {coop, 128, 256, 2, 1}, {coop, 128, 256, 1, 1}, {coop, 128, 192, 2, 1}, {coop, 128, 128, 2, 1}, {coop, 128, 128, 1, 1},
    {ping_pong, 64, 256, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 64, 1, 1}};
constexpr Config clustering_candidates[] = {
    {coop, 128, 128, 1, 1}, {coop, 128, 64, 1, 1}, {ping_pong, 64, 128, 1, 1}, {ping_pong, 64, 32, 1, 1},
    {ping_pong, 64, 16, 1, 1}, {ping_pong, 64, 64, 1, 1}};
// clang-format on

std::span<const Config> candidates_for(const problem::Product& product) {
  const bool has_ragged_rows = product.is_ragged(problem::Groups::Axis::rows);
  if (product.is_sparse()) return sparse_candidates;
  if (terms_of(product) > 1) return term_candidates;
  if (promotes(product)) return std::span(promoting_candidates).subspan(has_ragged_rows ? 2 : 0);
  return has_ragged_rows ? std::span<const Config>(ragged_candidates) : candidates;
}

}  // namespace

Choice choice_of(const Kernel& kernel, const Oriented& computes, const Target& target, std::optional<int> splits) {
  const Cost cost = CostModel(kernel, computes.product, target).cost(sizes_of(computes.product), splits);
  return {kernel.config.name(), computes, kernel.config.accumulators(), cost,
          [=](const problem::Product& product, const Strategy& strategy) {
            return make_step(kernel, product, strategy, target);
          }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> splits) {
  const problem::Product& product = given.product;
  const bool may_swap =
      can_swap_tile(product) && given.orientation == Orientation::plain && !product.groups && !promotes(product);
  const Oriented swapped = may_swap ? given.transposed(Orientation::swapped_tile) : Oriented();
  std::vector<Kernel> pool;
  std::vector<Ladder> ladders;
  const auto add = [&](std::span<const Config> configs, const Config& kind, bool splits_k) {
    const Oriented& computes = kind.swapped ? swapped : given;
    for (Config config : configs) {
      if (target.clusters_of(config.cluster_size()) == 0) continue;
      config.swapped = kind.swapped;
      config.elastic = kind.elastic;
      config.joins_in_cluster = kind.joins_in_cluster;
      if (std::optional<Kernel> kernel = fit(config, computes.product, splits_k))
        ladders.emplace_back(pool.emplace_back(std::move(*kernel)), computes, target);
    }
  };
  // Picks have the fewest rows, in enough matrices to fill a GPU.
  if (splits ? splits > 1 : may_split(product) && !product.picks) {
    if (!target.limited && may_swap) add(swapped_candidates, {.swapped = true, .joins_in_cluster = true}, true);
    if (!target.limited) add(clustering_candidates, {.joins_in_cluster = true}, true);
    add(splitting_candidates, {}, true);
  }
  if (!(splits > 1) && may_swap) {
    add(swapped_candidates, {.swapped = true}, false);
    if (!product.picks) add(elastic_candidates, {.swapped = true, .elastic = true}, false);
  }
  if (!(splits > 1) && !(may_swap && product.picks)) add(candidates_for(product), {}, false);
  if (pool.empty()) return {};
  std::vector<Choice> choices;
  // float32 leaves a place to the `thin` kernel.
  const int most = menu_size - (terms_of(product) > 1 ? 1 : 0);
  for (const std::size_t i : choose_best(std::move(ladders), most))
    choices.push_back(choice_of(pool[i], pool[i].config.swapped ? swapped : given, target, splits));
  std::erase_if(choices, [](const Choice& choice) { return std::isinf(choice.cost.microseconds); });
  return choices;
}

}  // namespace gemmsmith::cuda::hopper
