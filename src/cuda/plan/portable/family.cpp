// The rows of `portable` and `portable-blockscaled` in the table of families: their names and their menu.

#include <bit>
#include <span>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/block_scales.hpp"
#include "cuda/plan/common/operand_formats.hpp"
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
  config.is_block_scaled = take(rest, "portable-blockscaled");
  if (!take(rest, config.is_block_scaled ? "-" : "portable-", {&config.tile_rows, &config.tile_columns}) ||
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
  if (asked.tile == asked.family->name) return TileName();
  const std::optional<Config> config = read_config(asked.tile);
  return config ? std::optional(TileName{config->name(), broken_rule(*config)}) : std::nullopt;
}

/// Whether the loader could expand B from where it lies.
bool is_expandable(const Product& product) {
  if (product.a.dtype == DType::float32 || product.is_sparse()) return false;
  if (!expands(product) || product.rest || product.is_ragged(problem::Groups::Axis::depth)) return false;
  const bool k_major = k_majors(product).b;
  return has_readable_panels(product, k_major) && (!scales_weights(product) || groups_per_packet(product, k_major) > 0);
}

std::vector<Step> expand_or_widen_b(Product& product, const Request& asked, const Target& target) {
  const Config config = read_config(asked.tile).value_or(Config{64, 128, 2, 2});
  return convert_b(product, is_expandable(product) && can_expand(config, product), target);
}

/// The indices of a ragged K change with each k step, and the loader would wait for them.
bool copies_gather(const Product& product, const Request& asked, const Target& /*target*/) {
  return product.is_ragged(problem::Groups::Axis::depth) || asked.strategy.copies_gather.value_or(false);
}

KMajors needs_k_major(const Product& product) {
  const bool is_narrow = size_of(product.a.dtype) == 1;
  return {is_narrow, is_narrow};
}

/// Where the operands cannot change places, `hopper` first writes all of a float32 B as terms, however few the rows.
bool contends(const Product& product, const Target& /*target*/) {
  return is_full_float32(product) && !can_swap(product);
}

Choice choice_of(const Kernel& kernel, const Oriented& given, const Target& target, std::optional<int> splits) {
  return {
      kernel.config.name(), given, kernel.config.accumulators(), cost_of(kernel, given.product, target, splits),
      [=](const Product& product, const Strategy& strategy) { return make_step(kernel, product, strategy, target); }};
}

std::vector<Choice> menu(const Oriented& given, const Target& target, std::optional<int> splits) {
  std::vector<Choice> choices;
  const auto add = [&](std::span<const Config> tiles, bool splits_k) {
    for (Config config : tiles) {
      config.is_block_scaled = given.product.scaled_kind.has_value();
      const std::optional<Kernel> kernel = fit(config, given.product, splits_k, target);
      if (kernel && kernel->stages >= 3) choices.push_back(choice_of(*kernel, given, target, splits));
    }
  };
  if (!(splits > 1)) add(whole_tiles, false);
  if (splits ? splits > 1 : may_split(given.product)) add(splitting_tiles, true);
  return choices;
}

Choice force(const Request& asked, const Oriented& given, const Target& target, int splits) {
  std::string_view misfit;
  const std::optional<Kernel> kernel = fit(*read_config(asked.tile), given.product, splits > 1, target, &misfit);
  if (!kernel) refuse_config(asked, misfit);
  return choice_of(*kernel, given, target, splits);
}

template <bool is_block_scaled>
std::vector<TuningTile> tuning_tiles(const Product& product, const Target& target) {
  if (is_block_scaled && !target.has_scaled_mma()) return {};
  const Sizes sizes = sizes_of(product);
  std::vector<TuningTile> tiles;
  for (int rows = 16; rows <= 256; rows *= 2) {
    for (int columns = 64; columns <= 256; columns *= 2) {
      const std::int64_t count =
          sizes.batch * ceil_div(std::max<std::int64_t>(sizes.rows, 1), rows) * ceil_div(sizes.columns, columns);
      const double room = target.sms / static_cast<double>(count);
      const std::vector<int> splits = room < 1 ? std::vector<int>() : likely_splits(room, k_step_count(product));
      for (const auto& [down, across] : {std::pair(1, 4), {2, 2}, {2, 4}, {4, 2}})
        tiles.push_back({Config{rows, columns, down, across, {}, is_block_scaled}.name(), splits});
    }
  }
  return tiles;
}

std::string_view block_scaled_misfit(const Product& product, const Target& target) {
  if (!target.has_scaled_mma()) return "only sm_120 and sm_121 have its instructions";
  if (product.batch_invariant) return "it is not batch invariant";
  return scaled_kind_of(product) ? ""
                                 : "it takes two operands of MXFP8, MXFP4 or NVFP4, with 4-bit values in plain order";
}

constexpr OperandRules rules{
    .convert_b = expand_or_widen_b, .copies_gather = copies_gather, .needs_k_major = needs_k_major};

}  // namespace
}  // namespace portable

const Family portable_family{.name = "portable",
                             .read_tile = portable::read_tile,
                             .misfit = [](const problem::Product&, const Target&) { return std::string_view(); },
                             .operands = portable::rules,
                             .menu = portable::menu,
                             .force = portable::force,
                             .tuning_tiles = portable::tuning_tiles<false>,
                             .contends = portable::contends};

const Family block_scaled_family{.name = "portable-blockscaled",
                                 .read_tile = portable::read_tile,
                                 .misfit = portable::block_scaled_misfit,
                                 .operands = portable::rules,
                                 .menu = portable::menu,
                                 .force = portable::force,
                                 .tuning_tiles = portable::tuning_tiles<true>,
                                 .form_of = [](const problem::Product&) { return Form::block_scaled; }};

}  // namespace gemmsmith::cuda
