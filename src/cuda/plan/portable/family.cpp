// `portable`'s row of the table of families: its names and its menu.

#include <bit>
#include <span>

#include "cuda/plan/common/split.hpp"
#include "cuda/plan/portable/kernel.hpp"

namespace gemmsmith::cuda {
namespace portable {
namespace {

using problem::Product;

// With the `thin` kernel, these make a menu of 12 at most.
constexpr Config whole_tiles[] = {{256, 128, 4, 2}, {128, 256, 2, 4}, {128, 128, 2, 2}, {128, 128, 2, 4},
                                  {64, 128, 2, 2},  {64, 64, 2, 2},   {32, 128, 1, 4},  {16, 64, 1, 4}};
constexpr Config splitting_tiles[] = {{128, 128, 2, 4}, {64, 64, 2, 2}, {16, 64, 1, 4}};

std::optional<Config> read_config(std::string_view rest) {
  Config config;
  if (!take(rest, "portable-", {&config.tile_rows, &config.tile_columns}) ||
      !take(rest, "-w", {&config.warps_down, &config.warps_across})) {
    return std::nullopt;
  }
  if (int stages = 0; take(rest, "-s", {&stages})) config.stages = stages;
  return rest.empty() ? std::optional(config) : std::nullopt;
}

std::string_view broken_rule(const Config& config) {
  const auto is_side = [](unsigned size) { return size >= 16 && size <= 256 && std::has_single_bit(size); };
  if (config.stages == 1) return "there are at least 2 stages";
  if (!is_side(config.tile_rows) || !is_side(config.tile_columns) || config.tile_columns < 64)
    return "a tile has 16 to 256 rows and 64 to 256 columns, in powers of two";
  if (config.threads() != 128 && config.threads() != 256) return "a block has 4 or 8 warps";
  if (config.tile_rows < 16 * config.warps_down || config.tile_columns < 16 * config.warps_across)
    return "a warp takes at least 16 rows and 16 columns";
  return config.accumulators() > 128 ? "a thread has room for 128 accumulators" : "";
}

std::optional<TileName> read_tile(const Request& asked) {
  if (asked.tile == "portable") return TileName();
  const std::optional<Config> config = read_config(asked.tile);
  return config ? std::optional(TileName{config->name(), broken_rule(*config)}) : std::nullopt;
}

bool expands_b(const Product& product, const Request& asked) {
  return can_expand(read_config(asked.tile).value_or(Config{64, 128, 2, 2}), product);
}

/// The indices of a ragged K change with each k step, and the loader would wait for them.
bool copies_gather(const Product& product, const Request& asked, const Target& /*target*/) {
  return product.is_ragged(problem::Groups::Axis::depth) || asked.strategy.copies_gather.value_or(false);
}

Choice choice_of(const Kernel& kernel, const Oriented& given, const Target& target) {
  return {
      kernel.config.name(), given, kernel.config.accumulators(), cost_of(kernel, given.product, target),
      [=](const Product& product, const Strategy& strategy) { return make_step(kernel, product, strategy, target); }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<bool> splits_k) {
  std::vector<Choice> choices;
  const auto add = [&](std::span<const Config> tiles, bool splits) {
    for (const Config& config : tiles) {
      const std::optional<Kernel> kernel = fit(config, given.product, splits, target);
      if (kernel && kernel->stages >= 3) choices.push_back(choice_of(*kernel, given, target));
    }
  };
  if (splits_k != true) add(whole_tiles, false);
  if (splits_k.value_or(may_split(given.product))) add(splitting_tiles, true);
  return choices;
}

Choice force(const Request& asked, const Oriented& given, const Target& target, bool splits_k) {
  std::string_view misfit;
  const std::optional<Kernel> kernel = fit(*read_config(asked.tile), given.product, splits_k, target, &misfit);
  if (!kernel) refuse_config(asked, misfit);
  return choice_of(*kernel, given, target);
}

std::vector<TuningTile> tuning_tiles(const Product& /*product*/, const Target& /*target*/) {
  std::vector<TuningTile> tiles;
  for (int rows = 16; rows <= 256; rows *= 2) {
    for (int columns = 64; columns <= 256; columns *= 2) {
      for (const auto& [down, across] : {std::pair(1, 4), {2, 2}, {2, 4}, {4, 2}})
        tiles.push_back({Config{rows, columns, down, across}.name(), rows, columns});
    }
  }
  return tiles;
}

}  // namespace
}  // namespace portable

const Family portable_family{.name = "portable",
                             .read_tile = portable::read_tile,
                             .misfit = [](const problem::Product&, const Target&) { return std::string_view(); },
                             .operands = OperandRules{.expands_b = portable::expands_b,
                                                      .copies_gather = portable::copies_gather,
                                                      .needs_k_major = [](DType dtype) { return size_of(dtype) == 1; }},
                             .menu = portable::menu,
                             .force = portable::force,
                             .tuning_tiles = portable::tuning_tiles};

}  // namespace gemmsmith::cuda
