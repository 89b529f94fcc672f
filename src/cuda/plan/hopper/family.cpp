// `hopper`'s row of the table of families: its names, and which products and operands it takes.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/float_operands.hpp"
#include "cuda/plan/common/operand_copies.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/hopper/kernel.hpp"

namespace gemmsmith::cuda {
namespace hopper {

std::string Config::name() const {
  std::string text = fmt::format("hopper-{}-{}x{}-c{}x{}", ping_pong ? "pingpong" : "coop", tile_rows, tile_columns,
                                 cluster_rows, cluster_columns);
  if (swapped) text += elastic ? "-swapped-elastic" : "-swapped";
  if (joins_in_cluster) text += "-kcluster";
  if (stages) text += fmt::format("-s{}", *stages);
  if (staging) text += fmt::format("-e{}x{}x{}", staging->chunk_width, staging->output_buffers, staging->input_buffers);
  if (unrolled) text += *unrolled ? "-unrolled" : "-rolled";
  return text;
}

std::optional<Config> read_config(std::string_view tile) {
  Config config{.ping_pong = take(tile, "hopper-pingpong")};
  if (!(config.ping_pong || take(tile, "hopper-coop")) || !take(tile, "-", {&config.tile_rows, &config.tile_columns}) ||
      !take(tile, "-c", {&config.cluster_rows, &config.cluster_columns})) {
    return std::nullopt;
  }
  config.swapped = take(tile, "-swapped");
  config.elastic = config.swapped && take(tile, "-elastic");
  config.joins_in_cluster = take(tile, "-kcluster");
  if (int stages = 0; take(tile, "-s", {&stages})) config.stages = stages;
  if (Staging e; take(tile, "-e", {&e.chunk_width, &e.output_buffers, &e.input_buffers})) config.staging = e;
  config.unrolled = take_either(tile, "-unrolled", "-rolled");
  return tile.empty() ? std::optional(config) : std::nullopt;
}

namespace {

using problem::Product;

std::string_view broken_rule(const Config& config, const Strategy& strategy) {
  if (config.stages == 1) return "there are at least 2 stages";
  if (config.tile_rows % (config.ping_pong ? 64 : 128) != 0 || config.tile_rows > (config.ping_pong ? 192 : 256))
    return "a tile has 128 or 256 rows in coop, and 64, 128 or 192 in pingpong";
  if (config.tile_columns % 16 != 0 || config.tile_columns > 256) return "a tile has up to 256 columns, in steps of 16";
  if (config.accumulators() > most_accumulators) return "a thread has room for 208 accumulators";
  if (config.cluster_rows > 2 || config.cluster_columns > 2) return "a cluster is 1 or 2 tiles each way";
  if (config.elastic && (config.cluster_rows > 1 || config.joins_in_cluster || strategy.splits > 1))
    return "an elastic tile has a cluster of one row, and all of K";
  const auto [width, outputs, inputs] = config.staging.value_or(Staging{16});
  if (width != 16 && width != 32 && width != 64) return "a chunk has 16, 32 or 64 columns";
  return outputs > 8 || inputs > 8 ? "a warp has at most 8 buffers each way" : "";
}

std::optional<TileName> read_tile(const Request& asked) {
  const std::optional<Config> config = read_config(asked.tile);
  return config ? std::optional(TileName{config->name(), broken_rule(*config, asked.strategy)}) : std::nullopt;
}

std::string_view misfit(const Product& product, const Target& target) {
  if (!target.has_wgmma()) return "only a Hopper GPU has its instructions";
  if (is_full_float32(product) && (!can_hold_a(product) || product.batch_invariant))
    return "it takes float32 at full precision with neither scales along K nor 'batch_invariant'";
  if (product.a.dtype == DType::float32 && !is_full_float32(product) && product.is_ragged(problem::Groups::Axis::depth))
    return "it takes no tf32 with 'k_offsets'";
  if (!product.is_sparse()) return {};
  if (product.groups || product.gather) return "it takes a sparse 'b' with neither 'offsets' nor 'gather'";
  const bool is_aligned = product.a_positions ? has_aligned_rows(product.a_positions->transposed())
                                              : std::ranges::all_of(product.b_positions, has_aligned_rows);
  return is_aligned ? std::string_view() : "the positions of its sparse operand must start on 16 bytes";
}

/// `narrow` takes all the narrow weights that it can address.
std::vector<Step> widen_b(Product& product, const Request& /*asked*/, const Target& target) {
  return convert_b(product, false, target);
}

double least_microseconds(const Product& product, const Target& target) {
  double least = std::numeric_limits<double>::infinity();
  for (const Choice& choice : menu({product}, target, {})) least = std::min(least, choice.cost.microseconds);
  return least;
}

/// A copy costs time in proportion to A, and gathering in the loader in proportion to the product.
bool copies_gather(const Product& product, const Request& asked, const Target& target) {
  if (product.a.dtype == DType::float32) return true;  // Only TMA loads those.
  if (asked.strategy.copies_gather) return *asked.strategy.copies_gather;
  if (const std::optional<Config> config = read_config(asked.tile))
    return config->cluster_columns > 1 || config->swapped;
  Product of_copy = product;
  copy_gathered_operand(of_copy, target);
  return copy_microseconds(1, of_copy.workspace_bytes - product.workspace_bytes) + least_microseconds(of_copy, target) <
         least_microseconds(product, target);
}

KMajors needs_k_major(const Product& product) {
  return {size_of(product.a.dtype) != 2 && !can_hold_a(product),
          size_of(product.a.dtype) != 2 && terms_of(product) == 1};
}

Choice force(const Request& asked, const Oriented& given, const Target& target, int splits) {
  const Config config = *read_config(asked.tile);
  if (config.swapped && !can_swap_tile(given.product)) refuse_config(asked, "its rows and columns cannot be exchanged");
  if (target.clusters_of(config.cluster_size()) == 0)
    refuse_config(asked, "its cluster has more blocks than 'max_sms' allows");
  const Oriented computes = config.swapped ? given.transposed(Orientation::swapped_tile) : given;
  std::string_view reason;
  const std::optional<Kernel> kernel = fit(config, computes.product, splits > 1, &reason);
  if (!kernel) refuse_config(asked, reason);
  reason = config.joins_in_cluster ? cluster_misfit(config, kernel->shared.inputs, splits) : "";
  if (!reason.empty()) refuse_config(asked, reason);
  Choice choice = choice_of(*kernel, computes, target, splits);
  if (std::isinf(choice.cost.microseconds)) refuse_config(asked, "it has more blocks than 'max_sms' allows");
  return choice;
}

/// The tile, and its twin that joins in a cluster if the tiles leave half the GPU idle.
void add_tuning_tiles(Config config, const Product& product, const Target& target, std::vector<TuningTile>& tiles) {
  const Sizes sizes = sizes_of(product);
  const auto [rows, columns] =
      config.swapped ? std::pair(sizes.columns, sizes.rows) : std::pair(sizes.rows, sizes.columns);
  const std::int64_t count = sizes.batch *
                             ceil_div(std::max<std::int64_t>(rows, 1), config.tile_rows * config.cluster_rows) *
                             ceil_div(columns, config.tile_columns * config.cluster_columns);
  const int clusters = std::max(target.clusters_of(config.cluster_size()), 1);
  const std::int64_t last = (std::max<std::int64_t>(count, 1) - 1) % clusters + 1;
  const bool may_split = config.tile_columns % 32 == 0 && last < clusters && (count == last || !product.groups);
  tiles.push_back(
      {config.name(),
       may_split ? likely_splits(clusters / static_cast<double>(last), k_step_count(product)) : std::vector<int>(),
       false, config.cluster_columns == 1 && !config.swapped});
  config.joins_in_cluster = true;
  TuningTile twin{.name = config.name(), .must_split = true};
  for (int parts = most_blocks_in_cluster / config.cluster_size(); parts > 1; --parts) {
    if (count <= target.clusters_of(parts * config.cluster_size())) twin.splits.push_back(parts);
  }
  tiles.push_back(std::move(twin));
}

std::vector<TuningTile> tuning_tiles(const Product& product, const Target& target) {
  if (!target.has_wgmma()) return {};
  constexpr std::pair<bool, int> heights[] = {{false, 128}, {false, 256}, {true, 64}, {true, 128}, {true, 192}};
  std::vector<TuningTile> tiles;
  for (const auto& [ping_pong, rows] : heights) {
    for (int columns = 16; columns <= 256; columns += 16) {
      for (const auto& [down, across] : {std::pair(1, 1), {2, 1}, {1, 2}}) {
        Config config{ping_pong, rows, columns, down, across};
        if (config.accumulators() > most_accumulators) continue;
        add_tuning_tiles(config, product, target, tiles);
        config.swapped = can_swap(product) && !product.groups && !product.is_sparse();
        if (config.swapped) add_tuning_tiles(config, product, target, tiles);
      }
    }
  }
  return tiles;
}

bool quantizes(const Product& product, const Request& asked) {
  const bool has_floats = product.a.dtype == DType::float32 || product.b.front().dtype == DType::float32;
  return !has_floats && !product.is_sparse() && can_quantize(read_config(asked.tile).value_or(Config()), product);
}

}  // namespace
}  // namespace hopper

const Family hopper_family{.name = "hopper",
                           .read_tile = hopper::read_tile,
                           .misfit = hopper::misfit,
                           .operands = OperandRules{.convert_b = hopper::widen_b,
                                                    .copies_gather = hopper::copies_gather,
                                                    .needs_k_major = hopper::needs_k_major,
                                                    .is_only_a_sparse = true,
                                                    .holds_float_a = true},
                           .menu = hopper::menu,
                           .force = hopper::force,
                           .tuning_tiles = hopper::tuning_tiles,
                           .can_quantize = hopper::quantizes,
                           .claims_tiles = true,
                           .tolerates_spills = false};

}  // namespace gemmsmith::cuda
