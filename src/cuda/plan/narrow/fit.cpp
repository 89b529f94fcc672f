// Shares an SM's registers and shared memory out for one config.

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda::narrow {
namespace {

using problem::Product;

constexpr int least_stages = 3, most_stages = 8;

/// Deep stages spare barriers, and few rows of A leave room for them. A line of B has at most 128 bytes.
int deepest_stage(const Config& config, const Scales& scales, int bits) {
  const int wanted = config.tile_rows <= 32 || config.tile_columns >= 4 * config.tile_rows ? 256
                     : config.tile_rows <= 128                                             ? 128
                                                                                           : 64;
  return std::min(8 * device::line_bytes / bits, std::max<int>(wanted, scales.promoted_depth));
}

bool share_registers(Kernel& kernel, int bits) {
  constexpr int least_for_loaders = 40, most = 232;
  const bool has_short_groups = kernel.scales.scaling == Scaling::factor && kernel.granule <= 32;
  const int besides_sums = bits == 8 || has_short_groups ? 64 : 56;
  // The stages of a tall tile are short, and so are their tables.
  const int ample_for_loaders = kernel.config.tile_rows > 128 ? 56 : 72;
  const int groups = kernel.config.groups();
  kernel.launch_registers = std::min(512 / (groups + 1) / kernel.blocks_per_sm, most) / 8 * 8;
  const int total = (groups + 1) * kernel.launch_registers;
  const int needed = static_cast<int>(round_up(kernel.accumulators() + besides_sums, 8));
  const int ample = std::min((total - ample_for_loaders) / groups / 8 * 8, most);
  kernel.math_registers = std::max({kernel.launch_registers, needed, ample});
  kernel.loader_registers = std::min(total - groups * kernel.math_registers, kernel.launch_registers);
  return kernel.loader_registers >= least_for_loaders && needed <= most;
}

bool lay_out(Kernel& kernel, const Product& product) {
  constexpr int codebook_bytes = 256 * 128, barrier_bytes = 8;
  const Config& config = kernel.config;
  const int words = device::entry_words(kernel.scales.scaling, !product.b_zero_points.empty());
  kernel.table_bytes = config.tile_columns * kernel.stage_depth / kernel.granule / 2 * words * 4;
  const int row_scales = product.a_scales ? kernel.stage_depth / kernel.promoted_depth * config.tile_rows * 4 : 0;
  const int operands =
      kernel.stage_depth * (2 * config.tile_rows + config.tile_columns * bits_of(product.b.front().dtype) / 8);
  kernel.step_bytes = static_cast<int>(round_up(operands + kernel.table_bytes + row_scales, 1024));
  const int stage_bytes = config.k_groups * kernel.step_bytes;

  // A cluster's blocks have one tile each, and leave its sums where their stages were.
  const int sums = config.groups() * config.turns * kernel.chunk_rows * device::sums_pitch;
  const int own_sums = config.joins_in_cluster ? 0 : sums;
  const int codebook = product.b.front().dtype == DType::nf4_x2 ? codebook_bytes : 0;
  constexpr int tiles = device::scheduled_tiles * device::scheduled_tile_bytes;
  constexpr int tile_barriers = (2 * device::scheduled_tiles + 2) * barrier_bytes;
  const int rest = own_sums + codebook + tiles + tile_barriers + 3 * most_stages * barrier_bytes;
  const int room = shared_bytes_for(kernel.blocks_per_sm) - rest;
  kernel.stages = config.stages.value_or(std::min(room / stage_bytes, most_stages));
  const int stages = std::max(kernel.stages * stage_bytes, sums - own_sums);
  kernel.sums = config.joins_in_cluster ? 0 : stages;
  kernel.codebook = stages + own_sums;
  kernel.tiles = kernel.codebook + codebook;
  kernel.tile_barriers = kernel.tiles + tiles;
  kernel.stage_barriers = kernel.tile_barriers + tile_barriers;
  kernel.shared_bytes = stages + rest;
  return kernel.stages >= least_stages && kernel.stages <= most_stages && stages <= room;
}

std::string_view shape_misfit(const Kernel& kernel, const Product& product) {
  const Config& config = kernel.config;
  const int across = config.tile_columns / static_cast<int>(product.b.size());
  const int line = (*is_b_k_major(product) ? kernel.stage_depth : across) * bits_of(product.b.front().dtype) / 8;
  if (line > device::line_bytes || !std::has_single_bit<unsigned>(line)) return "TMA has no box for its lines of 'b'";
  if (kernel.promoted_depth > kernel.stage_depth) return "a stage must hold a whole block of scales";
  if (config.tile_rows % device::piece_rows != 0 && reduces_rows(product)) return "a reduction across rows needs 16";
  if (config.cluster_columns > 1 && gathers(product)) return "blocks cannot share rows that they gather";
  if (product.batch_invariant && fixed_parts(product).count % config.parts_per_block() != 0)
    return "its parts of K are not those of a batch-invariant call";
  return {};
}

}  // namespace

std::int64_t Kernel::k_steps(const Product& product) const {
  if (!product.rest) return ceil_div(product.depth, stage_depth);
  return ceil_div(product.a.columns, stage_depth) + ceil_div(product.rest->a.columns, stage_depth);
}

std::optional<Kernel> fit(const Config& config, const Product& product, bool splits_k, std::string_view* misfit) {
  Kernel kernel{.config = config,
                .scales = *scales_of(product, config.tile_rows),
                .splits_k = splits_k || config.joins_in_cluster,
                .sums_in_parts = fixed_parts(product).count > 1 && !config.joins_in_cluster};
  const Scales& scales = kernel.scales;
  kernel.promoted_depth = static_cast<int>(scales.promoted_depth);
  constexpr int most_held_sums = 128;
  kernel.holds_totals =
      kernel.sums_in_parts && kernel.accumulators() + config.tile_rows / 2 <= most_held_sums && config.groups() <= 2;
  kernel.height = config.tile_rows;
  kernel.share_rows = config.tile_rows >= 128 ? 32 : config.tile_rows;
  kernel.box_rows = config.tile_rows > 128 && config.tile_rows % 64 == 0 ? 64 : kernel.share_rows;
  const int bits = bits_of(product.b.front().dtype);
  // The sums pass through shared memory in chunks, which must not cost a stage.
  const int longest_chunk = config.tile_rows <= 64                                          ? 16
                            : config.groups() > 2 || (bits == 8 && config.tile_rows == 128) ? 32
                                                                                            : 64;
  kernel.chunk_rows = config.joins_in_cluster ? config.tile_rows : std::gcd(config.tile_rows, longest_chunk);

  const int across = config.tile_columns / static_cast<int>(product.b.size());
  const int deepest = config.stage_depth.value_or(deepest_stage(config, scales, bits));
  const int most_blocks = config.tile_rows > 64 || config.groups() > 2 ? 1 : config.groups() == 1 ? 3 : 2;
  std::string_view reason;
  for (int depth = deepest;
       depth >= config.stage_depth.value_or(std::max(kernel.promoted_depth, device::stage_depth)) || depth == deepest;
       depth /= 2) {
    kernel.stage_depth = depth;
    kernel.granule = static_cast<int>(std::gcd<std::int64_t>(scales.granule, scales.each_k ? across : depth));
    for (int blocks = config.blocks_per_sm.value_or(most_blocks); blocks >= config.blocks_per_sm.value_or(1);
         --blocks) {
      kernel.blocks_per_sm = blocks;
      reason = shape_misfit(kernel, product);
      if (reason.empty() && !share_registers(kernel, bits)) reason = "its sums need more registers than there are";
      if (reason.empty() && !lay_out(kernel, product)) reason = "shared memory must hold from 3 to 8 of its stages";
      if (reason.empty()) return kernel;
    }
  }
  if (misfit != nullptr) *misfit = reason;
  return std::nullopt;
}

}  // namespace gemmsmith::cuda::narrow
