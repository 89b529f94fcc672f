// How `narrow` splits K, and how long it takes.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <tuple>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda::narrow {
namespace {

using problem::Matrix;
using problem::Product;

int resident_clusters(const Kernel& kernel, const Target& target) {
  return target.clusters_of(kernel.config.cluster_columns) * (target.limited ? 1 : kernel.blocks_per_sm);
}

/// The rows that the average tile multiplies, or the tallest.
double height_of(const Kernel& kernel, const Product& product, bool of_tallest) {
  const std::int64_t rows = sizes_of(product).rows, share = kernel.share_rows;
  const std::int64_t padded = product.groups ? std::max(rows + share / 2, share) : round_up(rows, share);
  const std::int64_t tiles = of_tallest ? 1 : ceil_div(rows, kernel.height);
  return std::min<double>(kernel.height, static_cast<double>(padded) / static_cast<double>(tiles));
}

/// What it takes an SM to decode a group's slice.
double decoding_time(const Kernel& kernel, const Product& product) {
  const Matrix& b = product.b.front();
  const double codes = b.dtype == DType::int4_x2                 ? decode_int4
                       : b.dtype == DType::int8 || b.is_packed() ? decode_other
                                                                 : decode_float8;
  const Scaling scaling = kernel.scales.scaling;
  const int factors = scaling == Scaling::two_terms                              ? 2
                      : scaling == Scaling::none || scaling == Scaling::promoted ? 0
                                                                                 : 1;
  const bool is_plain = b.is_packed() && !b.fragment_order && *is_b_k_major(product);
  return codes + factors * decode_factor + (is_plain ? decode_plain_order : 0);
}

/// The norm that stands for the time of things that overlap, but not perfectly.
double overlapped(double first, double second, double power) {
  return std::pow(std::pow(first, power) + std::pow(second, power), 1 / power);
}

/// The bytes that a block takes in for each k, where it loads this share of A's.
double bytes_per_k(const Kernel& kernel, const Product& product, double height, double share = 1) {
  return 2 * height * share + kernel.config.tile_columns * bytes_per_element(product, false);
}

/// One k step of a block, on an SM that has `blocks` at work.
double step_time(const Kernel& kernel, const Product& product, double height, double blocks) {
  const Config& config = kernel.config;
  const double tensor = height * (per_row + (kernel.promoted_depth > 0 ? per_promoted_row / kernel.promoted_depth : 0));
  const double decoding = decoding_time(kernel, product);
  const double alone = (group_latency + decoding + unhidden_tensor * tensor) / (blocks * config.groups());
  const double work = overlapped(std::hypot(tensor, decoding), alone, 6) * config.tile_columns / device::slab_rows;
  const double intake = device::slice_depth *
                        bytes_per_k(kernel, product, height, config.cluster_columns > 1 ? multicast_share : 1) /
                        bytes_per_sm;
  return (overlapped(work, intake, 6) * kernel.stage_depth / device::slice_depth + per_step) *
         (1 + per_empty_row * (config.tile_rows - height));
}

/// What the parts of K add to the `finish` of each of a block's `rounds` of tiles.
double joining_time(const Kernel& kernel, const Product& product, int parts, double finish, double rounds) {
  if (kernel.config.joins_in_cluster)
    return rounds * (cluster_join + cluster_part * parts + finish * kernel.config.parts_per_block() * cluster_read) *
           (parts - 1) / parts;
  if (kernel.sums_in_parts && !kernel.holds_totals) return rounds * finish * parking * (fixed_parts(product).count - 1);
  return (memory_join + finish * memory_read * parts) * join_work(parts).rounds;
}

/// The tiles of a cluster that the product has, or under ragged rows is expected to have.
std::int64_t tile_count(const Kernel& kernel, const Product& product) {
  const Sizes sizes = sizes_of(product);
  const Config& config = kernel.config;
  // Groups differ, so some have more tiles than the mean one.
  const std::int64_t down =
      product.groups
          ? std::max(sizes.batch, ceil_div(product.rows + sizes.batch * config.tile_rows / 2, config.tile_rows))
          : sizes.batch * ceil_div(sizes.rows, kernel.height);
  return std::min(down, sizes.batch * sizes.rows) *
         ceil_div(sizes.columns, config.tile_columns * config.cluster_columns);
}

double microseconds(const Kernel& kernel, const Product& product, const Target& target, int wanted) {
  const Division division = division_of(kernel, product, target, tile_count(kernel, product), wanted);
  const Config& config = kernel.config;
  const Sizes sizes = sizes_of(product);
  // The busiest SM's tiles and parts of tiles, and the k steps that they take.
  const int room = std::max(target.clusters_of(config.joins_in_cluster ? division.parts : config.cluster_columns), 1);
  const std::int64_t wholes = ceil_div(division.whole_tiles, room);
  const std::int64_t parts = ceil_div(division.split_tiles * (config.joins_in_cluster ? 1 : division.long_parts), room);
  const std::int64_t steps =
      wholes * (config.joins_in_cluster ? division.steps : kernel.k_steps(product)) + parts * division.steps;
  const auto tiles = static_cast<double>(wholes + parts);
  const double blocks = std::min<double>(tiles, kernel.blocks_per_sm), rounds = std::ceil(tiles / blocks);
  const double height = height_of(kernel, product, rounds == 1);

  const double start = start_latency + per_byte_of_first_stage * config.k_groups * kernel.stage_depth *
                                           bytes_per_k(kernel, product, height);
  const double memory = static_cast<double>(sizes.batch * sizes.columns * sizes.depth) *
                        bytes_per_element(product, false) * (sizes.rows > kernel.height ? rereading : 1) /
                        streamed_bytes;
  const double finish = per_sum * height * config.tile_columns;
  double multiply = overlapped(static_cast<double>(steps) * step_time(kernel, product, height, blocks), memory, 5);
  if (rounds > 1 && kernel.blocks_per_sm > 1 && !product.groups) {
    // The last round may leave most blocks idle, and then cannot catch up while others wait for memory.
    const std::int64_t count =
        division.whole_tiles + division.split_tiles * (config.joins_in_cluster ? 1 : division.long_parts);
    const auto last_count = static_cast<double>((count - 1) % (room * kernel.blocks_per_sm) + 1);
    const double last_blocks = std::ceil(last_count / room);
    const auto length =
        static_cast<double>(parts > 0 || config.joins_in_cluster ? division.steps : kernel.k_steps(product));
    const double share = last_count * length * (config.joins_in_cluster ? division.parts : 1) /
                         static_cast<double>((division.whole_tiles + division.split_tiles) * kernel.k_steps(product));
    const double earlier = static_cast<double>(steps) - last_blocks * length;
    multiply = overlapped(earlier * step_time(kernel, product, height, blocks), memory * (1 - share), 5) +
               overlapped(last_blocks * length * step_time(kernel, product, height, last_blocks), memory * share, 5);
  }
  // A block that is not persistent has nothing in flight as it starts.
  return start * (config.joins_in_cluster ? rounds : 1) + multiply + rounds * finish +
         joining_time(kernel, product, division.parts, finish, rounds);
}

}  // namespace

FixedParts fixed_parts(const Product& product) {
  if (!product.batch_invariant || product.groups || product.rest) return {};
  // Those with which one row keeps an H100 busy, in whole stages of any depth.
  constexpr std::int64_t wanted_columns = 16384, deepest_stage = 256, least_depth = 512, most = 8;
  const auto count = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(
      std::min(wanted_columns / sizes_of(product).columns, product.depth / least_depth), 1, most)));
  const std::int64_t depth = round_up(ceil_div(product.depth, count), deepest_stage);
  return {static_cast<int>(ceil_div(product.depth, depth)), depth};
}

Division division_of(const Kernel& kernel, const Product& product, const Target& target, std::int64_t tiles,
                     int wanted) {
  const std::int64_t steps = kernel.k_steps(product);
  if (!kernel.splits_k) return {.whole_tiles = tiles, .steps = steps};
  if (kernel.config.joins_in_cluster) {
    const int own = kernel.config.parts_per_block();
    const FixedParts fixed = fixed_parts(product);
    const std::int64_t each = own * (fixed.count > 1           ? fixed.depth / kernel.stage_depth
                                     : product.batch_invariant ? steps
                                                               : ceil_div(steps, own * wanted));
    const auto parts = static_cast<int>(ceil_div(steps, each));
    return parts > 1 ? Division{0, tiles, parts, parts, each} : Division{.whole_tiles = tiles, .steps = each};
  }
  if (product.groups) return divide_all(tiles, steps, wanted);
  return divide_last_wave(tiles, resident_clusters(kernel, target), steps, wanted);
}

Kernel with_best_height(Kernel kernel, const Product& product, const Target& target, int wanted) {
  Kernel best = kernel;
  double least = microseconds(kernel, product, target, wanted);
  while (!product.groups && 2 * (kernel.height -= kernel.share_rows) > kernel.config.tile_rows) {
    const double time = microseconds(kernel, product, target, wanted);
    if (time < least) std::tie(best, least) = std::pair(kernel, time);
  }
  return best;
}

Cost cost_of(const Kernel& kernel, const Product& product, const Target& target, std::optional<int> splits) {
  const auto cost = [&](int wanted) {
    const Kernel best = with_best_height(kernel, product, target, wanted);
    const Division division = division_of(best, product, target, tile_count(best, product), wanted);
    // Short tiles gain from a split only in one line, behind a round of whole ones. Joining all of them in memory
    // costs 8 to 13 µs, which the model does not see.
    const bool joins_many = !kernel.config.joins_in_cluster && kernel.config.tile_rows < device::slab_rows &&
                            (division.whole_tiles == 0 || sizes_of(product).rows > kernel.config.tile_rows);
    const bool is_useless =
        kernel.splits_k && !splits && kernel.config.parts_per_block() == 1 && (division.parts == 1 || joins_many);
    return Cost{is_useless ? std::numeric_limits<double>::infinity() : microseconds(best, product, target, wanted),
                product.batch_invariant ? 1 : wanted};
  };
  if (splits || !kernel.splits_k || product.batch_invariant) return cost(splits.value_or(1));
  Cost best = cost(1);
  for (int wanted = 2; wanted <= most_parts_in_cluster; ++wanted) {
    if (const Cost other = cost(wanted); other.microseconds < best.microseconds) best = other;
  }
  return best;
}

}  // namespace gemmsmith::cuda::narrow
