// How `narrow` splits K, and how long it takes.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda::narrow {
namespace {

using problem::Product;

int resident_clusters(const Kernel& kernel, const Target& target) {
  return target.clusters_of(kernel.config.cluster_columns) * (target.limited ? 1 : kernel.blocks_per_sm);
}

/// The rows that the average tile multiplies.
double mean_height(const Kernel& kernel, const Product& product) {
  const std::int64_t rows = sizes_of(product).rows;
  const std::int64_t padded = product.groups ? std::max(rows + kernel.share_rows / 2, std::int64_t{kernel.share_rows})
                                             : round_up(rows, kernel.share_rows);
  return std::min<double>(kernel.config.tile_rows, 1.0 * padded / ceil_div(rows, kernel.config.tile_rows));
}

double microseconds(const Kernel& kernel, const Product& product, const Target& target, const Division& division) {
  const Config& config = kernel.config;
  const Sizes sizes = sizes_of(product);
  const double height = mean_height(kernel, product);
  const double weight_bytes = bytes_per_element(product, false);
  const double blocks = 1.0 * (division.whole_tiles + division.split_tiles * division.parts) * config.cluster_columns;
  // The busiest SM's k, and how many groups it has at work at once.
  const auto per_sm = [&](std::int64_t count) { return std::ceil(1.0 * count * config.cluster_columns / target.sms); };
  const double depth = kernel.stage_depth * (per_sm(division.whole_tiles) * kernel.k_steps(product) +
                                             per_sm(division.split_tiles * division.parts) * division.steps);
  const double together = std::min<double>(std::ceil(blocks / target.sms), kernel.blocks_per_sm);
  const double rounds = std::ceil(blocks / target.sms / together);

  const double tensor = per_row * height * (kernel.promoted_depth > 0 ? promotion_slowness : 1);
  const double slice = std::max(std::hypot(tensor, decoding), (group_latency + tensor) / (together * config.groups()));
  const double requested = 2 * height / config.cluster_columns + config.tile_columns * weight_bytes;
  const double load = std::min(1.0, blocks / target.sms);
  const double sm = depth * std::max(slice * config.groups() / device::slice_depth, requested * load / l2_bytes_per_sm);
  const double memory = 1.0 * sizes.batch * sizes.columns * sizes.depth * weight_bytes / streamed_bytes;
  const double finish = tile_latency + per_sum * height * config.tile_columns;
  const double join = division.parts == 1 ? 0
                      : config.joins_in_cluster
                          ? cluster_join + cluster_part * division.parts
                          : (memory_join + finish * division.parts) * join_work(division.parts).rounds;
  return start_latency + std::pow(std::pow(sm, 4) + std::pow(memory, 4), 0.25) + rounds * finish + join +
         (kernel.sums_in_parts ? rounds * finish * (fixed_parts(product).count - 1) : 0);
}

}  // namespace

std::int64_t tile_count(const Kernel& kernel, const Product& product) {
  const Sizes sizes = sizes_of(product);
  const Config& config = kernel.config;
  // Groups differ, so some have more tiles than the mean one.
  const std::int64_t down =
      product.groups
          ? std::max(sizes.batch, ceil_div(product.rows + sizes.batch * config.tile_rows / 2, config.tile_rows))
          : sizes.batch * ceil_div(sizes.rows, config.tile_rows);
  return std::min(down, sizes.batch * sizes.rows) *
         ceil_div(sizes.columns, config.tile_columns * config.cluster_columns);
}

FixedParts fixed_parts(const Product& product) {
  if (!product.batch_invariant || product.groups || product.rest) return {};
  // The fewest with which one row keeps most of an H100 busy, in whole stages of any depth.
  constexpr std::int64_t wanted_columns = 8192, deepest_stage = 256, least_depth = 1024, most = 4;
  const std::int64_t count = std::clamp<std::int64_t>(
      std::min(ceil_div(wanted_columns, sizes_of(product).columns), product.depth / least_depth), 1, most);
  const std::int64_t depth = round_up(ceil_div(product.depth, count), deepest_stage);
  return {static_cast<int>(ceil_div(product.depth, depth)), depth};
}

Division division_of(const Kernel& kernel, const Product& product, const Target& target, int wanted) {
  const std::int64_t tiles = tile_count(kernel, product), steps = kernel.k_steps(product);
  if (!kernel.splits_k) return {.whole_tiles = tiles, .steps = steps};
  if (const FixedParts fixed = fixed_parts(product); fixed.count > 1)
    return {0, tiles, fixed.count, fixed.count, fixed.depth / kernel.stage_depth};
  if (kernel.config.joins_in_cluster || product.groups) return divide_all(tiles, steps, wanted);
  return divide_last_wave(tiles, resident_clusters(kernel, target), steps, wanted);
}

Cost cost_of(const Kernel& kernel, const Product& product, const Target& target, std::optional<int> splits) {
  const auto cost = [&](int wanted) {
    const Division division = division_of(kernel, product, target, wanted);
    const bool is_useless = kernel.splits_k && division.parts == 1 && (!splits || kernel.config.joins_in_cluster);
    return Cost{is_useless ? std::numeric_limits<double>::infinity() : microseconds(kernel, product, target, division),
                product.batch_invariant ? 1 : wanted};
  };
  if (splits || !kernel.splits_k || product.batch_invariant) return cost(splits.value_or(1));
  Cost best = cost(2);
  for (int wanted = 3; wanted <= most_parts_in_cluster; ++wanted) {
    if (const Cost other = cost(wanted); other.microseconds < best.microseconds) best = other;
  }
  return best;
}

}  // namespace gemmsmith::cuda::narrow
