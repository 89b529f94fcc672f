// Fits a config to a product, and makes its launch and its generated `Config`.

#include <bit>

#include "cuda/device/blackwell/descriptors.hpp"
#include "cuda/model/launch.hpp"
#include "cuda/plan/blackwell/kernel.hpp"
#include "cuda/plan/common/block_scales.hpp"

namespace gemmsmith::cuda::blackwell {
namespace {

using problem::Product;

/// Of tensor memory, for the scales of both operands.
int sheet_columns_per_stage(const Product& product) {
  return 2 * scale_words(product) * static_cast<int>(device::sheet_columns);
}

void box_operands(const Config& config, const Product& product, KernelTensors& tensors) {
  const auto [a_k_major, b_k_major] = k_majors(product);
  const int pieces = std::max(static_cast<int>(product.b.size()), config.blocks());
  for (auto& [a, b] : tensors.segments) {
    a = hopper::operand_tensor(a.matrix, a_k_major, device::tensor_lanes, 1, product);
    if (gathers(product))
      a.box = Box{.transposed = !a_k_major,
                  .line_bytes = device::line_bytes,
                  .lines = 1,
                  .rounds = a.matrix.dtype == DType::float32,
                  .gathers = true};
    for (KernelTensor& panel : b)
      panel = hopper::operand_tensor(panel.matrix, b_k_major, config.columns / pieces, 1, product);
  }
}

std::string_view type_name(DType dtype, const Product& product) {
  return product.scaled_kind > device::MmaKind::mxf8f6f4 ? "e2m1" : ptx_type(dtype);
}

Skeleton make_skeleton(const hopper::Kernel& kernel, const Product& product, bool has_scheduler, bool cancels) {
  const hopper::Config& block = kernel.config;
  Skeleton skeleton{"blackwell"};
  skeleton.define_stages(product, fmt::format("{}x{}", block.tile_rows * block.cluster_rows, block.tile_columns),
                         false);
  hopper::define_pipeline(kernel, product, skeleton);
  skeleton.define("share_rows", device::tensor_lanes).define("has_scheduler", has_scheduler).define("cancels", cancels);
  const int used_columns = 2 * block.tile_columns + kernel.stages * sheet_columns_per_stage(product);
  skeleton.define("tensor_columns", std::bit_ceil(static_cast<unsigned>(used_columns)));
  skeleton.define_kind(product);
  skeleton.members += fmt::format("  static constexpr MmaType a_type = MmaType::{}, b_type = MmaType::{};\n",
                                  type_name(product.a.dtype, product), type_name(product.b.front().dtype, product));
  return skeleton;
}

/// The model has threads and memory of its own, and plays the clusters that a launch would cancel.
void put_on_model(Step& step, int clusters) {
  step.kernel.model = {"tcgen05.cuh", "  if (model::enter(geometry)) return;\n", "  model::leave();\n"};
  step.shape.threads += device::model::engine_threads;
  step.shape.shared_bytes += device::model::shared_bytes;
  step.shape.persistent = true;
  step.clusters = std::min<int>(clusters, step.geometry.order.count);
  step.join = {1, std::int64_t{step.clusters} * step.shape.cluster * device::model::bytes_per_block};
}

}  // namespace

std::optional<hopper::Kernel> fit(const Config& config, const Product& product, std::string_view* misfit) {
  if (product.scaled_kind && config.columns != scaled_columns) {
    if (misfit != nullptr) *misfit = "with scales of blocks, a tile has 128 columns";
    return std::nullopt;
  }
  hopper::Kernel kernel{.config = {false, device::tensor_lanes, config.columns, config.blocks(), 1},
                        .summation = {},
                        .tensors = product_tensors(product)};
  const int lines = static_cast<int>(device::tensor_lanes) + config.columns / config.blocks();
  kernel.needs = {.stage_bytes = lines * device::line_bytes + 2 * scale_words(product) * int{device::sheet_bytes},
                  .own_bytes = device::blackwell_own_bytes,
                  // The same configs then fit under emulation.
                  .spare_bytes = device::model::shared_bytes,
                  .has_windows = false};
  if (product.scaled_kind)
    kernel.needs.most_stages =
        (int{device::most_tensor_columns} - 2 * config.columns) / sheet_columns_per_stage(product);
  box_operands(config, product, kernel.tensors);
  const std::string_view reason = hopper::fit_epilogue(kernel, product);
  if (misfit != nullptr) *misfit = reason;
  return reason.empty() ? std::optional(kernel) : std::nullopt;
}

Step make_step(const hopper::Kernel& kernel, const Product& product, const Strategy& strategy, const Target& target) {
  const hopper::Config& block = kernel.config;
  const Config config{block.tile_rows * block.cluster_rows, block.tile_columns};
  const int clusters = target.clusters_of(config.blocks());
  const int width = config.columns / product.epilogue.acc_lanes;
  device::Geometry geometry = make_geometry(product, config.rows, width,
                                            strategy.bands.value_or(hopper::choose_bands(block, product, clusters)));
  geometry.tile_width = width;
  count_steps(product, geometry);
  const bool is_dynamic = strategy.dynamic.value_or(true);
  // A grid of all tiles needs their number, and would take every SM. Otherwise clusters claim tiles as in `hopper`.
  const bool cancels = is_dynamic && !product.has_listed_batch() && !target.limited;
  Step step{.config = config.name(),
            .kernel = make_skeleton(kernel, product, is_dynamic || product.has_listed_batch(), cancels),
            .product = product,
            .tensors = kernel.tensors,
            .shape = {.threads = device::pipeline_threads,
                      .shared_bytes = kernel.shared.total,
                      .cluster = config.blocks(),
                      .persistent = !cancels,
                      .cancels = cancels},
            .geometry = geometry,
            .tile_width = width,
            .clusters = cancels ? INT32_MAX : clusters,
            .takes_tickets = is_dynamic && !cancels,
            .mends_small_maps = !target.is_modelled()};
  if (target.is_modelled()) put_on_model(step, clusters);
  return step;
}

}  // namespace gemmsmith::cuda::blackwell
