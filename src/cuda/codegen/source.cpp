#include "cuda/codegen/source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <concepts>

#include "cuda/codegen/epilogue_source.hpp"
#include "cuda/codegen/instructions.hpp"
#include "cuda/plan/hopper_step.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/shared_layout.hpp"

namespace gemmsmith::cuda {
namespace {

/// What tells one skeleton's source from another's.
struct Skeleton {
  std::string_view name;
  /// The members of the generated `Config`.
  std::string members = {};
  /// For the kernel's name.
  std::string variant = {};
  /// How many blocks an SM must have the registers for.
  int blocks_per_sm = 1;

  template <std::integral T>
  void define(std::string_view constant, T value) {
    members += fmt::format("  static constexpr {} {} = {};\n", std::same_as<T, bool> ? "bool" : "int", constant, value);
  }

  void define_axes(const problem::Product& product) {
    constexpr std::string_view axes[] = {"none", "rows", "depth", "pieces"};
    const std::string_view axis = axes[static_cast<int>(ragged_axis(product))];
    define("batch_rank", batch_rank(product));
    members += fmt::format("  static constexpr Ragged ragged = Ragged::{};\n", axis);
    if (product.groups) variant += fmt::format("_ragged_{}", axis);
    if (gathers(product)) variant += "_gather";
    if (product.row_sum) variant += "_row_sum";
  }
};

/// The types in which the tensor cores get A and B.
std::pair<DType, DType> multiplied_types(const problem::Product& product) {
  if (is_microscaled(product)) return {DType::bfloat16, DType::bfloat16};
  return {product.a.dtype, expands(product) ? product.a.dtype : product.b.front().dtype};
}

/// What all kernels that multiply know of their operands, and of their sums.
void define_operands(const problem::Product& product, int stage_depth, Skeleton& skeleton) {
  const int panels = static_cast<int>(product.b.size());
  const DType a = product.a.dtype;
  const DType b = product.b.front().dtype;
  skeleton.define("panels", panels);
  skeleton.define("interleave", product.epilogue.acc_lanes / panels);
  skeleton.define("operand_bytes", size_of(a));
  skeleton.define("stage_depth", stage_depth);
  skeleton.members += fmt::format(
      "  using Activation = {};\n  using Weight = {};\n  using Wide = {};\n  using Partial = {};\n  using Sum = {};\n",
      to_string(a), to_string(b), to_string(multiplied_types(product).second), a == DType::int8 ? "int" : "float",
      product.epilogue.acc_type == epilogue::Type::integer ? "int" : "float");
  skeleton.variant = a == b ? std::string(ptx_type(a))
                            : fmt::format("{}_{}{}", ptx_type(a), is_microscaled(product) ? "mx" : "", ptx_type(b));
}

void define_runs(const MapKernel& kernel, Skeleton& skeleton) {
  skeleton.define("tile_rows", kernel.tile_rows);
  skeleton.define("tile_width", kernel.tile_width);
  skeleton.define("run", kernel.run);
  skeleton.define("rows_per_thread", kernel.rows_per_thread);
  skeleton.define("rows_in_flight", kernel.rows_in_flight);
}

/// How the groups of warps share the registers.
void define_registers(const HopperKernel& kernel, const Step& step, bool has_scheduler, Skeleton& skeleton) {
  const bool copies_by_thread = gathers(step.product) || kernel.shared.scale_bytes > 0;
  const int accumulators =
      kernel.config.accumulators() + (kernel.summation.promotes ? kernel.summation.wgmma_columns / 2 : 0);
  // The loader group spills in 24 registers if it copies by thread, or has a scheduler and no peer to share boxes with.
  const bool tight = accumulators > 160 && !copies_by_thread && !(has_scheduler && kernel.config.cluster_size() == 1);
  skeleton.define("loader_registers", tight ? 24 : 40);
  skeleton.define("math_registers", expands(step.product) ? 184 : tight ? 240 : 232);
  skeleton.define("expander_registers", expands(step.product) ? 104 : 0);
}

void define_shared_layout(const SharedLayout& shared, Skeleton& skeleton) {
  skeleton.define("inputs", shared.inputs);
  skeleton.define("input_bytes", shared.input_bytes);
  skeleton.define("input_pitch", shared.input_pitch);
  skeleton.define("outputs", shared.outputs);
  skeleton.define("output_pitch", shared.output_pitch);
  skeleton.define("vectors", shared.vectors);
  skeleton.define("vector_bytes", shared.vector_bytes);
  skeleton.define("scales", shared.scales);
  skeleton.define("scale_bytes", shared.scale_bytes);
  skeleton.define("tiles", shared.tiles);
  skeleton.define("tile_barriers", shared.tile_barriers);
  skeleton.define("stage_barriers", shared.stage_barriers);
  skeleton.define("vector_barriers", shared.vector_barriers);
  skeleton.define("input_barriers", shared.input_barriers);
}

/// What `hopper` and `portable` share.
Skeleton tiled_skeleton(std::string_view name, const Config& config, int stages, const Step& step) {
  const problem::Product& product = step.product;
  const auto [a_k_major, b_k_major] = k_majors(product);
  Skeleton skeleton{name};
  skeleton.define("tile_columns", config.tile_columns);
  skeleton.define("cluster_rows", config.cluster_rows);
  skeleton.define("cluster_columns", config.cluster_columns);
  skeleton.define("share_rows", config.portable ? config.tile_rows : device::slab_rows);
  skeleton.define("stages", stages);
  skeleton.define("elastic", config.elastic);
  skeleton.define("splits", stores_partials(step));
  skeleton.define("expands", expands(product));
  skeleton.define("gathers", gathers(product));
  skeleton.define("a_k_major", a_k_major);
  skeleton.define("b_k_major", b_k_major);
  skeleton.define("sparse_a", product.a_positions.has_value());
  skeleton.define("segments", product.rest ? 2 : 1);
  skeleton.define("promotes", promotes(product));
  skeleton.define("scales_rows", product.a_scales.has_value());
  define_operands(product, stage_depth_of(product), skeleton);
  if (splits_floats(product)) skeleton.variant += "x3";
  if (product.is_sparse()) skeleton.variant += "_sparse";
  skeleton.variant += fmt::format("_{}{}_", a_k_major ? 'k' : 'm', b_k_major ? 'k' : 'n');
  if (config.portable) {
    skeleton.variant +=
        fmt::format("{}x{}_w{}x{}", config.tile_rows, config.tile_columns, config.warps_down, config.warps_across);
  } else {
    skeleton.variant += fmt::format("{}_{}x{}_c{}x{}", config.ping_pong ? "pingpong" : "coop", config.tile_rows,
                                    config.tile_columns, config.cluster_rows, config.cluster_columns);
  }
  if (config.elastic) skeleton.variant += "_elastic";
  if (stores_partials(step)) skeleton.variant += "_split";
  if (promotes(product))
    skeleton.variant += product.a_scales || has_column_scales(product) ? "_block_scaled" : "_promoted";
  if (is_quantizing(product)) skeleton.variant += "_quantize";
  skeleton.define_axes(product);
  return skeleton;
}

Skeleton skeleton_of(const HopperKernel& kernel, const Step& step) {
  const Config& config = kernel.config;
  const bool has_scheduler =
      step.product.groups || config.strategy.dynamic.value_or(true);  // So no size is compiled in.
  Skeleton skeleton = tiled_skeleton("hopper", config, kernel.stages, step);
  skeleton.define("ping_pong", config.ping_pong);
  skeleton.define("tile_rows", config.tile_rows);
  skeleton.define("tile_width", config.tile_columns / step.product.epilogue.acc_lanes);
  skeleton.define("stage_bytes", stage_bytes(config, step.product));
  define_registers(kernel, step, has_scheduler, skeleton);
  skeleton.define("streams_a", streams_a(config, step.product));
  skeleton.define("has_scheduler", has_scheduler);
  skeleton.define("b_swizzle", step.tensors[1].box.value_or(Box{.line_bytes = device::line_bytes}).line_bytes);
  skeleton.define("first_edge_map", count_maps(step.tensors, &KernelTensor::box));
  skeleton.define("a_has_edge", step.tensors[0].edge && step.tensors[0].access == Access::staged);
  skeleton.define("b_has_edge", step.tensors[1].edge && step.tensors[1].access == Access::staged);
  skeleton.define("unrolled", kernel.unrolled);
  skeleton.define("chunk_width", kernel.staging.chunk_width);
  skeleton.define("input_buffers", kernel.staging.input_buffers);
  skeleton.define("output_buffers", kernel.staging.output_buffers);
  define_shared_layout(kernel.shared, skeleton);
  skeleton.define("wgmma_columns", kernel.summation.wgmma_columns);
  skeleton.define("granule", kernel.summation.granule);
  const auto [a, b] = multiplied_types(step.product);
  const auto [a_k_major, b_k_major] = k_majors(step.product);
  skeleton.define("can_be_slim", std::ranges::count(kernel.narrower, device::slim_elastic_columns) != 0);
  std::vector<int> widths = kernel.narrower;
  widths.push_back(kernel.summation.wgmma_columns);
  for (const int columns : widths)
    skeleton.members += wgmma_function({a, b, step.product.is_sparse()}, columns, a_k_major, b_k_major);
  return skeleton;
}

Skeleton skeleton_of(const PortableKernel& kernel, const Step& step) {
  const problem::Product& product = step.product;
  const bool sparse_b = !product.b_positions.empty();
  Skeleton skeleton = tiled_skeleton("portable", kernel.config, kernel.stages, step);
  skeleton.define("warps_down", kernel.config.warps_down);
  skeleton.define("warps_across", kernel.config.warps_across);
  skeleton.define("lanes", product.epilogue.acc_lanes);
  define_runs(kernel.finish, skeleton);
  skeleton.define("a_has_whole_pieces", kernel.a_has_whole_pieces);
  skeleton.define("b_has_whole_pieces", kernel.b_has_whole_pieces);
  skeleton.define("sparse_b", sparse_b);
  skeleton.define("splits_floats", splits_floats(product));
  skeleton.define("scales_columns", has_column_scales(product));
  skeleton.define("b_values", kernel.stage.b_values);
  skeleton.define("positions", kernel.stage.positions);
  skeleton.define("scales", kernel.stage.scales);
  skeleton.define("stage_bytes", kernel.stage.bytes);
  const auto [a, b] = multiplied_types(product);
  skeleton.members += mma_function({sparse_b ? b : a, sparse_b ? a : b, product.is_sparse()});
  return skeleton;
}

Skeleton skeleton_of(const ThinKernel& kernel, const Step& step) {
  Skeleton skeleton{.name = "thin", .blocks_per_sm = kernel.blocks_per_sm};
  skeleton.define("warps", kernel.warps);
  skeleton.define("lanes", step.product.epilogue.acc_lanes);
  define_runs(kernel.finish, skeleton);
  define_operands(step.product, 8 * device::line_bytes / bits_of(step.product.b.front().dtype), skeleton);
  const DType type = multiplied_types(step.product).first;
  const DType wide = size_of(type) == 1 && type != DType::int8 ? DType::float16 : type;
  skeleton.members += mma_function({wide, wide});
  skeleton.variant += fmt::format("_w{}", kernel.warps);
  skeleton.define_axes(step.product);
  return skeleton;
}

Skeleton skeleton_of(const MapKernel& kernel, const Step& step) {
  Skeleton skeleton{
      .name = "map",
      .variant = fmt::format("{}x{}{}", kernel.tile_rows, kernel.tile_width, kernel.adds_partials ? "_split" : "")};
  define_runs(kernel, skeleton);
  skeleton.define("splits", kernel.adds_partials);
  skeleton.define("terms_in_flight", kernel.terms_in_flight);
  skeleton.define_axes(step.product);
  return skeleton;
}

Skeleton skeleton_of(const ScheduleKernel& /*kernel*/, const Step& /*step*/) {
  return {.name = "schedule", .variant = "tiles"};
}

}  // namespace

KernelSource generate(const Step& step) {
  Skeleton skeleton = std::visit([&](const auto& kernel) { return skeleton_of(kernel, step); }, step.kernel);
  std::string name = fmt::format("gemmsmith_{}_{}", skeleton.name, skeleton.variant);
  for (const std::string& activation : step.product.epilogue.activations) name += "_" + activation;
  std::string text = fmt::format(
      R"(#include "{skeleton}.cuh"

namespace gemmsmith::device {{

struct Config {{
{members}}};

{epilogue}
extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {name}(
    const __grid_constant__ Geometry geometry, const __grid_constant__ Array<Strided, {tensors}> tensors,
    const __grid_constant__ Array<TensorMap, {maps}> maps) {{
  {skeleton}_kernel<Config, Epilogue>({{geometry, tensors.items, maps.items}});
}}

}}  // namespace gemmsmith::device
)",
      fmt::arg("skeleton", skeleton.name), fmt::arg("members", skeleton.members),
      fmt::arg("epilogue", epilogue_source(step)), fmt::arg("threads", step.shape.threads),
      fmt::arg("blocks", skeleton.blocks_per_sm), fmt::arg("name", name), fmt::arg("tensors", step.tensors.size()),
      fmt::arg("maps", count_maps(step.tensors, &KernelTensor::box) + count_maps(step.tensors, &KernelTensor::edge)));
  return {std::move(name), std::move(text)};
}

}  // namespace gemmsmith::cuda
