// The launch of a fitted kernel, and its generated `Config`.

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/narrow/kernel.hpp"

namespace gemmsmith::cuda::narrow {
namespace {

using problem::Matrix;
using problem::Product;

/// Whether each `length` neighbours along a row of the table are one aligned load. `tensors` have k as their columns.
bool lie_in_runs(const std::vector<KernelTensor>& tensors, bool each_k, int length) {
  return std::ranges::all_of(tensors, [&](const KernelTensor& tensor) {
    const Matrix rows = each_k ? tensor.matrix : tensor.matrix.transposed();
    const auto is_aligned = [&](std::int64_t elements) { return elements % length == 0; };
    return size_of(rows.dtype) <= 4 && rows.slot_aligned && rows.column_stride == 1 && rows.blocks.columns == 1 &&
           rows.blocks.first_column == 0 && is_aligned(rows.columns) && is_aligned(rows.offset / size_of(rows.dtype)) &&
           is_aligned(rows.row_stride) && std::ranges::all_of(rows.batch_strides, is_aligned);
  });
}

KernelTensors tensors_of(const Kernel& kernel, const Product& product, int run) {
  const Config& config = kernel.config;
  const bool k_major = *is_b_k_major(product);
  const int across = config.tile_columns / static_cast<int>(product.b.size());
  const int bits = bits_of(product.b.front().dtype);
  KernelTensors tensors = product_tensors(product);
  access_by_runs(tensors, run);
  for (auto& [a, b] : tensors.segments) {
    // TMA is slow to fill lines with zeros, and those past the last row are never stored.
    const auto lines = std::min<std::int64_t>(kernel.box_rows / config.cluster_columns, product.rows);
    if (!gathers(product)) a.box = Box{false, device::line_bytes, static_cast<int>(lines)};
    for (KernelTensor& panel : b) {
      panel.matrix = problem::as_bits(panel.matrix);
      panel.box =
          Box{!k_major, (k_major ? kernel.stage_depth : across) * bits / 8, k_major ? across : kernel.stage_depth};
      // Any code of 4 bits is finite, and past K it meets zeros, and a scale of zero.
      panel.box->ends_with_line =
          k_major && bits == 4 && (kernel.scales.granule == 0 || product.depth % kernel.granule == 0);
    }
  }
  return tensors;
}

void define_table(const Kernel& kernel, const KernelTensors& tensors, Skeleton& skeleton) {
  constexpr std::string_view scalings[] = {"none", "factor", "two_terms", "power", "promoted"};
  const Scales& scales = kernel.scales;
  const std::vector<KernelTensor>& own = tensors.microscales.empty() ? tensors.column_scales : tensors.microscales;
  skeleton.members +=
      fmt::format("  static constexpr Scaling scaling = Scaling::{};\n", scalings[static_cast<int>(scales.scaling)]);
  skeleton.define("has_zero_points", !tensors.zero_points.empty()).define("scales_each_k", scales.each_k);
  skeleton.define("granule", kernel.granule).define("table_bytes", kernel.table_bytes);
  // Longer jobs take fewer instructions, as long as every thread of a warp has one.
  constexpr int long_job = 16, short_job = 8, short_run = 4;
  const auto lie = [&](const std::vector<KernelTensor>& list, int length) {
    return lie_in_runs(list, scales.each_k, length);
  };
  const int places = kernel.config.tile_columns / static_cast<int>(tensors.segments.front().b.size()) *
                     kernel.stage_depth / kernel.granule;
  const int job = places >= long_job * device::warp_size && lie(own, long_job) && lie(tensors.zero_points, long_job)
                      ? long_job
                      : short_job;
  skeleton.define("job_places", job)
      .define("scales_in_runs", lie(own, short_run))
      .define("zero_points_in_runs", lie(tensors.zero_points, short_run));
  // A job's places lie within one such run of columns.
  const auto spans_jobs = [](const KernelTensor& each) {
    const problem::Blocks& blocks = each.matrix.blocks;
    return each.matrix.row_stride == 0 || (blocks.rows % long_job == 0 && blocks.first_row % long_job == 0);
  };
  skeleton.define("one_scale_per_job", !own.empty() && !scales.each_k && std::ranges::all_of(own, spans_jobs));
  const auto registers = [&](const std::vector<KernelTensor>& list) {
    return list.empty() ? 0 : job * std::max(size_of(list.front().matrix.dtype), lie(list, short_run) ? 1 : 4) / 4;
  };
  const int room = kernel.loader_registers >= 64 && lie(own, short_run) ? 32 : 16,
            tables = kernel.config.k_groups * static_cast<int>(tensors.segments.front().b.size());
  const int per_round = std::max(registers(own) + registers(tensors.zero_points), 1) * tables;
  skeleton.define("table_rounds", static_cast<int>(std::bit_floor<unsigned>(std::max(room / per_round, 1))));
}

/// Long batches gain nothing, unless each has a branch.
int choose_batch_depth(const Kernel& kernel, const Matrix& b) {
  const bool has_branch = kernel.scales.scaling == Scaling::power && b.fragment_order && !kernel.scales.each_k;
  const bool has_room = kernel.accumulators() == kernel.config.tile_rows / 2 &&
                        kernel.math_registers - kernel.accumulators() >= (kernel.blocks_per_sm > 1 ? 72 : 64);
  return has_branch && has_room ? std::min(kernel.stage_depth / 2, 64) : 32;
}

/// As many as there are registers for, while each thread still has work. A heavy epilogue has enough to do in one.
int choose_rows_in_flight(const Kernel& kernel, const Product& product, int run) {
  constexpr int most_words = 16, most_instructions = 512;
  const Config& config = kernel.config;
  const epilogue::Program& program = product.epilogue;
  int words = program.acc_lanes * (kernel.config.joins_in_cluster ? 2 : 1);
  for (const auto& port : program.inputs) words += port.lanes;
  const int jobs = kernel.chunk_rows * device::slab_rows / program.acc_lanes / run;
  const int threads =
      device::warps_per_group * device::warp_size * (kernel.config.joins_in_cluster ? 2 * kernel.config.k_groups : 1);
  // Only in a cluster have all the tile's sums left the registers.
  const int room = config.joins_in_cluster && kernel.math_registers >= 160 ? 2 * most_words : most_words;
  const int rows = std::min(
      {jobs / threads, room / (run * words), most_instructions / (run * static_cast<int>(program.code.size()))});
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(rows, 1, 4)));
}

Skeleton make_skeleton(const Kernel& kernel, const Product& product, const KernelTensors& tensors, int run,
                       bool has_scheduler) {
  const Config& config = kernel.config;
  const Matrix& b = product.b.front();
  const bool promotes = kernel.promoted_depth > 0;
  Skeleton skeleton{.name = "narrow", .blocks_per_sm = kernel.blocks_per_sm};
  skeleton.define_operands(product, kernel.stage_depth);
  skeleton.variant += fmt::format("_k{}_{}x{}_c1x{}{}{}", *is_b_k_major(product) ? 'k' : 'n', config.tile_rows,
                                  config.tile_columns, config.cluster_columns,
                                  config.joins_in_cluster ? "_kcluster"
                                  : kernel.splits_k       ? "_split"
                                                          : "",
                                  promotes ? "_block_scaled" : "");
  skeleton.define_axes(product);
  skeleton.define("tile_rows", config.tile_rows)
      .define("tile_columns", config.tile_columns)
      .define("groups", config.groups())
      .define("k_groups", config.k_groups)
      .define("turns", config.turns);
  skeleton.define("tile_width", config.tile_columns / product.epilogue.acc_lanes)
      .define("share_rows", kernel.share_rows)
      .define("box_rows", kernel.box_rows);
  skeleton.define("has_own_height", kernel.share_rows < config.tile_rows);
  skeleton.define("cluster_rows", 1).define("cluster_columns", config.cluster_columns).define("elastic", false);
  skeleton.define("splits_k", kernel.splits_k).define("joins_in_cluster", config.joins_in_cluster);
  skeleton.define("sums_in_parts", kernel.sums_in_parts)
      .define("holds_totals", kernel.holds_totals)
      .define("has_scheduler", has_scheduler);
  skeleton.define("segments", product.rest ? 2 : 1).define("gathers", gathers(product));
  skeleton.define("b_k_major", *is_b_k_major(product)).define("fragment_order", b.fragment_order);
  skeleton.define("weight_bits", bits_of(b.dtype))
      .define("promotes", promotes)
      .define("scales_rows", product.a_scales.has_value());
  skeleton.define("promoted_depth", promotes ? kernel.promoted_depth : kernel.stage_depth);
  skeleton.define("batch_depth", choose_batch_depth(kernel, b));
  define_table(kernel, tensors, skeleton);
  skeleton.define("launch_registers", kernel.launch_registers).define("loader_registers", kernel.loader_registers);
  skeleton.define("math_registers", kernel.math_registers);
  skeleton.define("lanes", product.epilogue.acc_lanes).define("run", run).define("chunk_rows", kernel.chunk_rows);
  const int rows_in_flight = choose_rows_in_flight(kernel, product, run);
  skeleton.define("rows_per_thread", reduces_rows(product) ? device::piece_rows : rows_in_flight)
      .define("rows_in_flight", rows_in_flight);
  skeleton.define("stages", kernel.stages).define("step_bytes", kernel.step_bytes).define("sums", kernel.sums);
  skeleton.define("codebook", kernel.codebook)
      .define("tiles", kernel.tiles)
      .define("tile_barriers", kernel.tile_barriers);
  skeleton.define("stage_barriers", kernel.stage_barriers);
  for (int height = config.tile_rows; height > 0;
       height = device::height_below(height, config.tile_rows, kernel.share_rows))
    skeleton.define_wgmma({.left = product.a.dtype, .right = product.a.dtype, .holds_left = true}, height, true, true);
  return skeleton;
}

/// The base columns that a thread finishes at once. Those of a batch-invariant reduction must not depend on the tile.
int choose_run(const Kernel& kernel, const Product& product) {
  if (reduces_rows(product)) return 2;
  const bool is_light =
      product.epilogue.acc_lanes == 1 && product.epilogue.code.size() <= 16 && product.inputs.size() <= 2;
  return is_light && kernel.config.tile_rows >= 64 && is_invariant(0, product) ? 8
         : product.epilogue.acc_lanes == 1                                     ? 4
                                                                               : 2;
}

/// The rows of A are most of what a block requests, so neighbours lie side by side. A band is as many lines of tiles as
/// keep their rows in the L2 cache.
Bands choose_bands(const Kernel& kernel, const Product& product) {
  constexpr std::int64_t cached_bytes = 16'000'000;
  const std::int64_t lines = ceil_div(sizes_of(product).rows, kernel.height);
  const std::int64_t most = std::max<std::int64_t>(cached_bytes / (2 * product.depth * kernel.config.tile_rows), 4);
  return {static_cast<int>(product.groups ? most : ceil_div(lines, ceil_div(lines, most))), false};
}

}  // namespace

Step make_step(const Kernel& fitted, const Product& product, const Strategy& strategy, const Target& target) {
  const Kernel kernel = with_best_height(fitted, product, target, strategy.splits.value_or(1));
  const Config& config = kernel.config;
  const int run = choose_run(kernel, product), lanes = product.epilogue.acc_lanes;
  const bool has_scheduler =
      !config.joins_in_cluster && (product.has_listed_batch() || strategy.dynamic.value_or(true));
  KernelTensors tensors = tensors_of(kernel, product, run);
  Step step{.config = config.name(),
            .kernel = make_skeleton(kernel, product, tensors, run, has_scheduler),
            .product = product,
            .tensors = std::move(tensors),
            .shape = {(1 + config.groups()) * device::warps_per_group * device::warp_size, kernel.shared_bytes,
                      config.cluster_columns},
            .geometry = make_geometry(product, kernel.height, config.tile_columns / lanes * config.cluster_columns,
                                      strategy.bands.value_or(choose_bands(kernel, product))),
            .tile_width = device::slab_rows / lanes,
            .clusters = target.clusters_of(config.cluster_columns) * (target.limited ? 1 : kernel.blocks_per_sm)};
  device::Geometry& geometry = step.geometry;
  const std::int64_t tiles = geometry.splits.whole_tiles = geometry.order.count;
  geometry.tile_height = kernel.height;
  geometry.first_k_steps = ceil_div(product.a.columns, kernel.stage_depth);
  geometry.k_steps = kernel.k_steps(product);
  if (sizes_of(product).rows <= kernel.height) geometry.weight_policy = device::evict_first;
  if (can_guess_weights(product)) {
    geometry.early_blocks = tiles * std::max(strategy.splits.value_or(1), fixed_parts(product).count);
    geometry.early_bytes = early_line_bytes / config.k_groups;
  }

  const int wanted = strategy.splits.value_or(1), sums = config.tile_rows * config.tile_columns;
  const Division division = division_of(kernel, product, target, tiles, wanted);
  apply(division, config.joins_in_cluster ? std::nullopt : std::optional(sums), step);
  // Blocks take whichever SMs the previous kernel leaves first. If each can have its own, two must not fit on one.
  const int room = target.clusters_of(config.joins_in_cluster ? division.parts : config.cluster_columns);
  if ((config.joins_in_cluster ? tiles : geometry.order.count) <= room) step.spaced_bytes = shared_bytes_for(2) + 1;
  if (config.joins_in_cluster) {
    geometry.splits.steps = division.steps;
    step.shape.cluster = division.parts;
    step.shape.persistent = false;
    step.clusters = static_cast<int>(tiles);
    return step;
  }
  step.takes_tickets = strategy.dynamic.value_or(geometry.order.count > static_cast<device::u32>(step.clusters));
  if (!product.groups && division.split_tiles * division.long_parts <= step.clusters)
    geometry.splits.patience = device::last_patience;
  if (kernel.sums_in_parts) {
    geometry.splits.steps = fixed_parts(product).depth / kernel.stage_depth;
    if (!kernel.holds_totals)
      step.join = {1, std::min<std::int64_t>(step.clusters, tiles) * config.cluster_columns * sums *
                          std::int64_t{sizeof(float)}};
  }
  return step;
}

}  // namespace gemmsmith::cuda::narrow
