// The launch of a fitted kernel, and its generated `Config`.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.hpp"
#include "cuda/plan/hopper/cost.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

using Axis = problem::Groups::Axis;
using problem::Product;

/// Where the weights are most of what a kernel reads, it prefetches them, and has the L2 cache evict them first.
void plan_weight_stream(const Config& config, const Product& product, device::Geometry& geometry) {
  constexpr int early_bytes = 32 * 1024;
  const bool is_a = streams_a(config, product);
  const bool has_many_rows =
      is_a ? product.width > rows_limit::prefetch_as_a : product.rows > rows_limit::prefetch_weights;
  if (has_many_rows || product.is_ragged(Axis::depth)) return;
  if (can_guess_weights(product))
    geometry.early_bytes = early_bytes / (is_a ? config.tile_rows / config.cluster_columns : config.tile_columns);
  if ((is_a ? product.width : sizes_of(product).rows) <= rows_limit::evict_weights)
    geometry.weight_policy = device::evict_first;
}

/// How the warpgroups share the registers.
void define_registers(const Kernel& kernel, const Product& product, bool has_scheduler, Skeleton& skeleton) {
  const bool copies_by_thread = gathers(product) || kernel.shared.scale_bytes > 0;
  const int accumulators =
      kernel.config.accumulators() + (kernel.summation.promotes ? kernel.summation.wgmma_columns / 2 : 0);
  // The loader group spills in 24 registers if it copies by thread, or has a scheduler and no peer to share boxes with.
  const bool tight = (accumulators > 160 || (kernel.summation.holds_a && accumulators > 128)) && !copies_by_thread &&
                     !(has_scheduler && kernel.config.cluster_size() == 1);
  skeleton.define("loader_registers", tight ? 24 : 40);
  skeleton.define("math_registers", tight ? 240 : 232);
}

Skeleton make_skeleton(const Kernel& kernel, const Product& product, const Strategy& strategy) {
  const Config& config = kernel.config;
  const KernelTensor &a = kernel.tensors.a(), &b = kernel.tensors.first_panel();
  // Whether tiles outnumber clusters has no say in this, so that no size is compiled in.
  const bool has_scheduler =
      !config.joins_in_cluster && (product.has_listed_batch() || strategy.dynamic.value_or(true));
  const std::string tile = fmt::format("{}_{}x{}_c{}x{}{}", config.ping_pong ? "pingpong" : "coop", config.tile_rows,
                                       config.tile_columns, config.cluster_rows, config.cluster_columns,
                                       config.elastic            ? "_elastic"
                                       : config.joins_in_cluster ? "_kcluster"
                                                                 : "");
  Skeleton skeleton{"hopper"};
  skeleton.define_stages(product, tile, kernel.splits_k);
  define_pipeline(kernel, product, skeleton);
  define_registers(kernel, product, has_scheduler, skeleton);
  skeleton.define("share_rows", device::slab_rows).define("has_scheduler", has_scheduler);
  skeleton.define("holds_a", kernel.summation.holds_a).define("streams_a", streams_a(config, product));
  skeleton.define("a_has_edge", a.edge && a.access == Access::staged);
  skeleton.define("b_has_edge", b.edge && b.access == Access::staged);
  skeleton.define("wgmma_columns", kernel.summation.wgmma_columns)
      .define("columns_per_scale", kernel.summation.columns_per_scale);
  const auto [left, right] = multiplied_types(product);
  const auto [a_k_major, b_k_major] = k_majors(product);
  std::vector<int> widths = kernel.narrower;
  widths.push_back(kernel.summation.wgmma_columns);
  const Skeleton::Factors factors{left, right, product.is_sparse(), kernel.summation.holds_a};
  if (config.elastic) {
    skeleton.define_wgmmas(factors, widths, a_k_major);
  } else {
    skeleton.define_wgmma(factors, widths.back(), a_k_major, b_k_major);
  }
  return skeleton;
}

}  // namespace

/// Neighbouring clusters should share the operand of which a block requests the most lines, since the GPU merges their
/// requests. So a band of columns, which is walked row by row, serves a block that mostly requests A.
///
/// Bands are as thick as makes the tiles in work at one time a square, which reads the least of both operands. They
/// are thicker where that fills a wave, and there is only one if the operand that it spans stays in the L2 cache.
Bands choose_bands(const Config& config, const Product& product, int clusters) {
  constexpr double cached_bytes = 12e6;
  const int a_lines = config.tile_rows / config.cluster_columns;
  const int b_lines = config.tile_columns / config.cluster_rows;
  const bool of_columns = a_lines == b_lines ? config.cluster_rows > 1 : a_lines > b_lines;
  const int height = config.tile_rows * config.cluster_rows;
  const int width = config.tile_columns * config.cluster_columns;
  const std::int64_t columns = product.width * product.epilogue.acc_lanes;
  const Sizes sizes = sizes_of(product);
  const std::int64_t down = ceil_div(sizes.rows, height);
  const std::int64_t across = ceil_div(columns, width);

  // A group may be of any height, whatever their mean.
  const std::int64_t count = of_columns ? across : ceil_div(product.rows, height);
  const double square = std::sqrt(1.0 * clusters * height * width) / (of_columns ? width : height);
  const double wanted = std::max(square, 1.0 * clusters / static_cast<double>(of_columns ? down : across));
  const double spanned_bytes =
      static_cast<double>((of_columns ? columns : product.rows) * sizes.depth) * size_of(product.a.dtype);
  const std::int64_t bands = spanned_bytes <= cached_bytes ? 1 : std::llround(static_cast<double>(count) / wanted);
  return {static_cast<int>(ceil_div(count, std::max<std::int64_t>(bands, 1))), of_columns};
}

void define_pipeline(const Kernel& kernel, const Product& product, Skeleton& skeleton) {
  const Config& config = kernel.config;
  const SharedLayout& shared = kernel.shared;
  const std::vector<int>& narrower = kernel.narrower;
  const std::optional<Box>& b_box = kernel.tensors.first_panel().box;
  skeleton.define("ping_pong", config.ping_pong).define("elastic", config.elastic);
  skeleton.define("joins_in_cluster", config.joins_in_cluster).define("terms", terms_of(product));
  skeleton.define("tile_rows", config.tile_rows).define("tile_columns", config.tile_columns);
  skeleton.define("tile_width", config.tile_columns / product.epilogue.acc_lanes);
  skeleton.define("cluster_rows", config.cluster_rows).define("cluster_columns", config.cluster_columns);
  skeleton.define("least_columns", narrower.empty() ? config.tile_columns : narrower.front());
  skeleton.define("column_step", narrower.empty() ? device::elastic_chunk : config.tile_columns - narrower.back());
  skeleton.define("stages", kernel.stages).define("stage_bytes", kernel.needs.stage_bytes);
  skeleton.define("b_swizzle", b_box ? b_box->line_bytes : device::line_bytes);
  skeleton.define("first_edge_map", kernel.tensors.count_maps(&KernelTensor::box));
  skeleton.define("unrolled", kernel.unrolled).define("chunk_width", kernel.staging.chunk_width);
  skeleton.define("input_buffers", kernel.staging.input_buffers);
  skeleton.define("output_buffers", kernel.staging.output_buffers);
  skeleton.define("inputs", shared.inputs).define("input_bytes", shared.input_bytes);
  skeleton.define("outputs", shared.outputs).define("output_bytes", shared.output_bytes);
  skeleton.define("input_pitch", shared.input_pitch).define("output_pitch", shared.output_pitch);
  skeleton.define("vectors", shared.vectors).define("vector_bytes", shared.vector_bytes);
  skeleton.define("scales", shared.scales).define("scale_bytes", shared.scale_bytes);
  skeleton.define("tiles", shared.tiles).define("tile_barriers", shared.tile_barriers);
  skeleton.define("stage_barriers", shared.stage_barriers).define("vector_barriers", shared.vector_barriers);
  skeleton.define("input_barriers", shared.input_barriers).define("own_memory", shared.own_memory);
}

Step make_step(const Kernel& kernel, const Product& product, const Strategy& strategy, const Target& target) {
  // The tile as it runs. An elastic one has the same source at any width.
  Config config = kernel.config;
  KernelTensors tensors = kernel.tensors;
  if (config.elastic) {
    config.tile_columns = CostModel(kernel, product, target).best_width(sizes_of(product)).columns;
    box_operands(config, product, tensors);
  }
  const int clusters = target.clusters_of(config.cluster_size());
  const int width = config.tile_columns / product.epilogue.acc_lanes;
  const int height = config.tile_rows * config.cluster_rows;
  device::Geometry geometry = make_geometry(product, height, width * config.cluster_columns,
                                            strategy.bands.value_or(choose_bands(config, product, clusters)));
  geometry.tile_width = width;
  plan_weight_stream(config, product, geometry);
  if (config.elastic) geometry.stages = std::min(kernel.stages, kernel.shared.inputs / stage_bytes(config, product));
  count_steps(product, geometry);
  const std::int64_t tiles = geometry.order.count;
  Step step{.config = kernel.config.name(),
            .kernel = make_skeleton(kernel, product, strategy),
            .product = product,
            .tensors = std::move(tensors),
            .shape = {device::pipeline_threads, kernel.shared.total, config.cluster_size()},
            .geometry = geometry,
            .tile_width = width};
  const Division division =
      division_of(config, ragged_axis(product), tiles, clusters, geometry.k_steps, strategy.splits.value_or(1));
  apply(division, config.joins_in_cluster ? std::nullopt : std::optional(config.tile_rows * config.tile_columns), step);
  if (config.joins_in_cluster) {
    step.shape.cluster *= division.parts;
    step.shape.persistent = false;
    step.clusters = static_cast<int>(tiles);
    return step;
  }
  const std::int64_t count = step.geometry.order.count;
  // The fewest clusters that need no more waves, which leaves power and SMs to others.
  const auto needed = static_cast<int>(ceil_div(count, ceil_div(count, clusters)));
  step.clusters = product.groups || division.parts > 1 ? clusters : needed;
  step.takes_tickets = strategy.dynamic.value_or(count > clusters);
  if (!product.groups && division.split_tiles * division.long_parts <= clusters)
    step.geometry.splits.patience = device::last_patience;
  return step;
}

}  // namespace gemmsmith::cuda::hopper
