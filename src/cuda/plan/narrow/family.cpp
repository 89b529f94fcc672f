// `narrow`'s row of the table of families: its names, its menu, and which products it takes.

#include <algorithm>
#include <cmath>

#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda {
namespace narrow {

std::string Config::name() const {
  std::string text = fmt::format("narrow-{}x{}-c1x{}{}", tile_rows, tile_columns, cluster_columns,
                                 joins_in_cluster ? "-kcluster" : "");
  if (k_groups > 1) text += fmt::format("-g{}", k_groups);
  if (turns > 1) text += fmt::format("-t{}", turns);
  if (stage_depth) text += fmt::format("-k{}", *stage_depth);
  if (blocks_per_sm) text += fmt::format("-b{}", *blocks_per_sm);
  if (stages) text += fmt::format("-s{}", *stages);
  return text;
}

namespace {

using problem::Product;

constexpr int heights[] = {8, 16, 32, 48, 64, 96, 128, 160, 192, 256};

constexpr Config whole_candidates[] = {{256, 128, 2}, {128, 128, 2}, {64, 256}, {64, 128},
                                       {32, 128},     {16, 256},     {16, 128}, {8, 128}};
/// Tall tiles take the fixed parts of a batch-invariant product two at a time.
constexpr Config invariant_candidates[] = {{128, 128, 1, true, 1, 2}, {128, 64, 1, true, 2, 2}};
constexpr Config ragged_candidates[] = {{256, 128, 2}, {256, 128}, {128, 128, 2}, {128, 128}, {64, 256}, {64, 128},
                                        {32, 128},     {16, 128},  {8, 128},      {16, 64},   {8, 64}};
constexpr Config splitting_candidates[] = {{256, 128, 2}, {32, 128}, {16, 128}, {8, 128}};
constexpr Config clustering_candidates[] = {{128, 128, 1, true},  {16, 128, 1, true},   {128, 64, 1, true, 2},
                                            {64, 64, 1, true, 2}, {32, 64, 1, true, 2}, {16, 64, 1, true, 2},
                                            {8, 64, 1, true, 2}};

std::optional<Config> read_config(std::string_view tile) {
  Config config;
  if (!take(tile, "narrow-", {&config.tile_rows, &config.tile_columns}) ||
      !take(tile, "-c1x", {&config.cluster_columns}))
    return std::nullopt;
  config.joins_in_cluster = take(tile, "-kcluster");
  take(tile, "-g", {&config.k_groups});
  take(tile, "-t", {&config.turns});
  if (int depth = 0; take(tile, "-k", {&depth})) config.stage_depth = depth;
  if (int blocks = 0; take(tile, "-b", {&blocks})) config.blocks_per_sm = blocks;
  if (int stages = 0; take(tile, "-s", {&stages})) config.stages = stages;
  return tile.empty() ? std::optional(config) : std::nullopt;
}

std::string_view broken_rule(const Config& config, const Strategy& strategy) {
  if (std::ranges::count(heights, config.tile_rows) == 0)
    return "a tile has 8, 16, 32, 48, 64, 96, 128, 160, 192 or 256 rows";
  if (config.tile_columns % 64 != 0 || config.tile_columns > 256) return "a tile has 64, 128, 192 or 256 columns";
  if (config.cluster_columns > (config.joins_in_cluster || config.tile_rows < 16 ? 1 : 2))
    return "a cluster is the parts of one tile, or two tiles of at least 16 rows";
  if (config.groups() > 4 || config.turns > 2) return "a block has at most 4 groups, and they take at most 2 turns";
  if (config.parts_per_block() > 1 && !config.joins_in_cluster)
    return "only in a 'kcluster' does a block have several parts of K";
  if (config.joins_in_cluster && strategy.splits > most_parts_in_cluster) return "a cluster has at most 8 blocks";
  const int depth = config.stage_depth.value_or(64);
  if (depth != 64 && depth != 128 && depth != 256) return "a stage holds 64, 128 or 256 k";
  return config.blocks_per_sm > 4 ? "an SM has at most 4 blocks" : "";
}

std::optional<TileName> read_tile(const Request& asked) {
  if (asked.tile == "narrow") return TileName{};
  const std::optional<Config> config = read_config(asked.tile);
  return config ? std::optional(TileName{config->name(), broken_rule(*config, asked.strategy)}) : std::nullopt;
}

std::string_view misfit(const Product& product, const Target& target) {
  if (!target.has_wgmma()) return "only a Hopper GPU has its instructions";
  if (!expands(product) || size_of(product.a.dtype) != 2 || product.epilogue.acc_type == epilogue::Type::integer)
    return "it takes a 'b' of 4 or 8 bits beside an 'a' of 16";
  if (product.is_sparse() || product.is_ragged(problem::Groups::Axis::depth))
    return "it takes neither a sparse operand nor 'k_offsets'";
  if (!is_b_k_major(product).has_value()) return "the lines of 'b' must be contiguous, and start on 16 bytes";
  return scales_of(product) ? "" : "the blocks of its scales must be a multiple of 16 long";
}

Choice choice_of(const Kernel& kernel, const Oriented& given, const Target& target, std::optional<int> splits) {
  return {
      kernel.config.name(), given, kernel.accumulators(), cost_of(kernel, given.product, target, splits),
      [=](const Product& product, const Strategy& strategy) { return make_step(kernel, product, strategy, target); }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> splits) {
  const Product& product = given.product;
  std::vector<Choice> choices;
  const auto add = [&](std::span<const Config> configs, bool splits_k) {
    for (const Config& config : configs) {
      if (target.clusters_of(config.cluster_columns) == 0 ||
          (config.joins_in_cluster && (target.limited || splits > most_parts_in_cluster)))
        continue;
      if (const std::optional<Kernel> kernel = fit(config, product, splits_k))
        choices.push_back(choice_of(*kernel, given, target, splits));
    }
  };
  const bool splits_k = splits ? splits > 1 : may_split(product), is_listed = product.has_listed_batch();
  if ((splits_k && !is_listed) || fixed_parts(product).count > 1) add(clustering_candidates, splits_k);
  if (splits_k) add(std::span(splitting_candidates).first(splits > 1 || !is_listed ? 4 : 1), true);
  if (fixed_parts(product).count > 1) add(invariant_candidates, false);
  if (!(splits > 1)) add(is_listed ? std::span<const Config>(ragged_candidates) : whole_candidates, false);
  std::erase_if(choices, [](const Choice& choice) { return std::isinf(choice.cost.microseconds); });
  return choices;
}

Choice force(const Request& asked, const Oriented& given, const Target& target, int splits) {
  const Config config = *read_config(asked.tile);
  if (target.clusters_of(config.cluster_columns) == 0 || (config.joins_in_cluster && target.limited))
    refuse_config(asked, "it has more blocks than 'max_sms' allows");
  std::string_view reason;
  const std::optional<Kernel> kernel = fit(config, given.product, splits > 1, &reason);
  if (!kernel) refuse_config(asked, reason);
  return choice_of(*kernel, given, target, splits);
}

/// Gathered rows cannot be shared, which matters only once the tensor cores are the limit.
bool copies_gather(const Product& product, const Request& asked, const Target& /*target*/) {
  if (asked.strategy.copies_gather) return *asked.strategy.copies_gather;
  if (const std::optional<Config> config = read_config(asked.tile)) return config->cluster_columns > 1;
  return sizes_of(product).rows > rows_limit::gather_beside_narrow;
}

std::vector<TuningTile> tuning_tiles(const Product& product, const Target& target) {
  std::vector<TuningTile> tiles;
  if (!misfit(product, target).empty()) return tiles;
  const std::vector<int> splits = {2, 3, 4, 6, 8};
  for (const int rows : heights) {
    if (rows > 4 * std::max<std::int64_t>(sizes_of(product).rows, 4)) break;
    for (const int columns : {64, 128, 192, 256}) {
      tiles.push_back({Config{rows, columns}.name(), splits});
      if (rows >= 64) tiles.push_back({.name = Config{rows, columns, 2}.name(), .splits = splits, .can_gather = false});
      tiles.push_back({.name = Config{rows, columns, 1, true}.name(), .splits = splits, .must_split = true});
      if (columns <= 128) tiles.push_back({Config{rows, columns, 1, true, 2}.name(), splits});
    }
  }
  return tiles;
}

}  // namespace
}  // namespace narrow

const Family narrow_family{
    .name = "narrow",
    .read_tile = narrow::read_tile,
    .misfit = narrow::misfit,
    .operands = OperandRules{.convert_b = narrow::prepare_range,
                             .copies_gather = narrow::copies_gather,
                             .needs_k_major = [](const problem::Product&) { return KMajors{.a = true}; }},
    .menu = narrow::menu,
    .force = narrow::force,
    .tuning_tiles = narrow::tuning_tiles,
    .claims_tiles = true,
    .tolerates_spills = false};

}  // namespace gemmsmith::cuda
