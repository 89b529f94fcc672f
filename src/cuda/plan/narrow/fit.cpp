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

/// Lines of B are as long as leaves room for the rows of A.
int choose_stage_depth(const Config& config, const Scales& scales, int bits) {
  const int longest = 8 * device::line_bytes / bits;
  const int wanted = config.tile_rows <= 32 ? 256 : config.tile_rows <= 128 ? 128 : 64;
  return std::min(longest, std::max<int>(wanted, scales.promoted_depth));
}

bool share_registers(Kernel& kernel) {
  constexpr int least_for_loaders = 40, ample_for_loaders = 72, besides_sums = 56, most = 232;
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
  constexpr int bytes_of_sm = 233472, reserved_per_block = 1024, codebook_bytes = 256 * 128, barrier_bytes = 8;
  const Config& config = kernel.config;
  const int words = device::entry_words(kernel.scales.scaling, !product.b_zero_points.empty());
  kernel.table_bytes = config.tile_columns * kernel.stage_depth / kernel.granule / 2 * words * 4;
  const int row_scales = product.a_scales ? kernel.stage_depth / kernel.promoted_depth * config.tile_rows * 4 : 0;
  const int operands =
      kernel.stage_depth * (2 * config.tile_rows + config.tile_columns * bits_of(product.b.front().dtype) / 8);
  kernel.stage_bytes = static_cast<int>(round_up(operands + kernel.table_bytes + row_scales, 1024));

  // A cluster's blocks have one tile each, and leave its sums where their stages were.
  const int sums = config.groups() * kernel.chunk_rows * device::sums_pitch;
  const int own_sums = config.joins_in_cluster ? 0 : sums;
  const int codebook = product.b.front().dtype == DType::nf4_x2 ? codebook_bytes : 0;
  constexpr int tiles = device::scheduled_tiles * device::scheduled_tile_bytes;
  constexpr int tile_barriers = (2 * device::scheduled_tiles + 2) * barrier_bytes;
  const int rest = own_sums + codebook + tiles + tile_barriers + 2 * most_stages * barrier_bytes;
  const int room = bytes_of_sm / kernel.blocks_per_sm / 128 * 128 - reserved_per_block - rest;
  kernel.stages = config.stages.value_or(std::min(room / kernel.stage_bytes, most_stages));
  const int stages = std::max(kernel.stages * kernel.stage_bytes, sums - own_sums);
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
  if (config.joins_in_cluster && (product.groups || !kernel.splits_k)) return "a cluster joins the parts of a dense K";
  return {};
}

}  // namespace

std::int64_t Kernel::k_steps(const Product& product) const {
  if (!product.rest) return ceil_div(product.depth, stage_depth);
  return ceil_div(product.a.columns, stage_depth) + ceil_div(product.rest->a.columns, stage_depth);
}

std::optional<Kernel> fit(const Config& config, const Product& product, bool splits_k, std::string_view* misfit) {
  const bool has_fixed_parts = fixed_parts(product).count > 1;
  Kernel kernel{.config = config,
                .scales = *scales_of(product),
                .splits_k = splits_k || (has_fixed_parts && config.joins_in_cluster),
                .sums_in_parts = has_fixed_parts && !config.joins_in_cluster};
  if (config.promoted) {
    kernel.scales.scaling = Scaling::promoted;
    kernel.scales.promoted_depth = std::gcd(128, kernel.scales.granule);
  }
  const Scales& scales = kernel.scales;
  kernel.stage_depth =
      config.stage_depth.value_or(choose_stage_depth(config, scales, bits_of(product.b.front().dtype)));
  const int across = config.tile_columns / static_cast<int>(product.b.size());
  kernel.granule =
      static_cast<int>(std::gcd<std::int64_t>(scales.granule, scales.each_k ? across : kernel.stage_depth));
  kernel.promoted_depth = static_cast<int>(scales.promoted_depth);
  kernel.share_rows = config.tile_rows >= 128 ? config.tile_rows / 4 : config.tile_rows;
  kernel.chunk_rows =
      config.joins_in_cluster ? config.tile_rows : std::gcd(config.tile_rows, config.tile_rows > 64 ? 32 : 16);

  std::string_view reason = shape_misfit(kernel, product);
  const int most_blocks = config.tile_rows > 64 ? 1 : config.groups() == 1 ? 3 : 2;
  for (kernel.blocks_per_sm = config.blocks_per_sm.value_or(most_blocks); reason.empty(); --kernel.blocks_per_sm) {
    const std::string_view lack = !share_registers(kernel)    ? "its sums need more registers than there are"
                                  : !lay_out(kernel, product) ? "shared memory must hold from 3 to 8 of its stages"
                                                              : "";
    if (lack.empty()) return kernel;
    if (config.blocks_per_sm || kernel.blocks_per_sm == 1) reason = lack;
  }
  if (misfit != nullptr) *misfit = reason;
  return std::nullopt;
}

}  // namespace gemmsmith::cuda::narrow
