#include "cuda/codegen/source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <concepts>

#include "cuda/codegen/epilogue_source.hpp"

namespace gemmsmith::cuda {
namespace {

/// What tells one skeleton's source from another's.
struct Skeleton {
  std::string_view name;
  /// The members of the generated `Config`.
  std::string members = {};
  /// For the kernel's name.
  std::string variant = {};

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

std::string_view ptx_type(DType dtype) {
  switch (dtype) {
    case DType::float8_e4m3fn: return "e4m3";
    case DType::float8_e5m2: return "e5m2";
    case DType::int8: return "s8";
    default: return dtype == DType::bfloat16 ? "bf16" : "f16";
  }
}

/// PTX names every accumulator of a wgmma, so the instruction is written out for the one width in use.
std::string wgmma_function(int columns, DType a, DType b, bool a_k_major, bool b_k_major) {
  const int count = columns / 2;
  const bool is_integer = a == DType::int8;
  std::string registers;
  std::string constraints;
  for (int i = 0; i < count; ++i) {
    registers += fmt::format("{}%{}{}", i % 16 == 0 ? "\"\n        \"" : " ", i, i + 1 < count ? "," : "");
    constraints += fmt::format("{}\"+{}\"(d[{}]){}", i > 0 && i % 8 == 0 ? "\n          " : " ", is_integer ? 'r' : 'f',
                               i, i + 1 < count ? "," : "");
  }
  std::string modifiers = is_integer ? "" : ", 1, 1";
  if (size_of(a) == 2) modifiers += fmt::format(", {:d}, {:d}", !a_k_major, !b_k_major);
  const std::string shape = fmt::format("m64n{}k{}.{}.{}.{}", columns, device::part_bytes / size_of(a),
                                        is_integer ? "s32" : "f32", ptx_type(a), ptx_type(b));
  return fmt::format(
      "\n  static GEMMSMITH_DEVICE void wgmma(Partial (&d)[{0}], u64 a, u64 b, u32 accumulate) {{\n"
      "    asm volatile(\n        \"{{.reg .pred p; setp.ne.b32 p, %{1}, 0; \"\n"
      "        \"wgmma.mma_async.sync.aligned.{2} {{{3}}}, %{0}, %{4}, p{5};}}\"\n"
      "        :{6}\n        : \"l\"(a), \"l\"(b), \"r\"(accumulate));\n  }}\n",
      count, count + 2, shape, registers, count + 1, modifiers, constraints);
}

void define_summation(const Summation& summation, const problem::Product& product, Skeleton& skeleton) {
  skeleton.define("operand_bytes", size_of(product.a.dtype));
  skeleton.define("stage_depth", stage_depth_of(product));
  skeleton.define("promotes", summation.promotes);
  skeleton.define("wgmma_columns", summation.wgmma_columns);
  skeleton.define("scales_rows", product.a_scales.has_value());
  skeleton.define("granule", summation.granule);
  skeleton.members +=
      fmt::format("  using Partial = {};\n  using Sum = {};\n", product.a.dtype == DType::int8 ? "int" : "float",
                  product.epilogue.acc_type == epilogue::Type::integer ? "int" : "float");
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

int map_count(const Step& step) {
  return static_cast<int>(std::ranges::count_if(step.tensors, [](const KernelTensor& t) { return t.box.has_value(); }));
}

Skeleton skeleton_of(const HopperKernel& kernel, const Step& step) {
  const Config& config = kernel.config;
  const bool a_k_major = step.tensors[0].access == Access::staged;
  const Box b = step.tensors[1].box.value_or(Box());
  const int panels = static_cast<int>(step.product.b.size());
  const int lanes = step.product.epilogue.acc_lanes;
  const bool copies_by_thread = gathers(step.product) || kernel.shared.scale_bytes > 0;
  const int accumulators = config.accumulators() + (kernel.summation.promotes ? kernel.summation.wgmma_columns / 2 : 0);
  const bool has_scheduler = step.product.groups || step.geometry.takes_tickets != 0;
  // The loader group spills in 24 registers if it copies by thread, or if it has a scheduler and no peer to share its
  // boxes with.
  const bool tight = accumulators > 160 && !copies_by_thread && !(has_scheduler && config.cluster_size() == 1);
  Skeleton skeleton{"hopper"};
  skeleton.define("ping_pong", config.ping_pong);
  skeleton.define("tile_rows", config.tile_rows);
  skeleton.define("tile_columns", config.tile_columns);
  skeleton.define("tile_width", config.tile_columns / lanes);
  skeleton.define("cluster_rows", config.cluster_rows);
  skeleton.define("cluster_columns", config.cluster_columns);
  skeleton.define("stages", kernel.stages);
  skeleton.define("loader_registers", tight ? 24 : 40);
  skeleton.define("math_registers", tight ? 240 : 232);
  skeleton.define("has_scheduler", has_scheduler);
  skeleton.define("gathers", gathers(step.product));
  skeleton.define("a_k_major", a_k_major);
  skeleton.define("b_k_major", !b.transposed);
  skeleton.define("b_swizzle", b.line_bytes);
  skeleton.define("segments", step.product.rest ? 2 : 1);
  skeleton.define("panels", panels);
  skeleton.define("interleave", lanes / panels);
  skeleton.define("first_edge_map", map_count(step));
  skeleton.define("unrolled", kernel.unrolled);
  skeleton.define("chunk_width", kernel.staging.chunk_width);
  skeleton.define("input_buffers", kernel.staging.input_buffers);
  skeleton.define("output_buffers", kernel.staging.output_buffers);
  define_shared_layout(kernel.shared, skeleton);
  define_summation(kernel.summation, step.product, skeleton);
  skeleton.members += wgmma_function(kernel.summation.wgmma_columns, step.product.a.dtype, step.product.b.front().dtype,
                                     a_k_major, !b.transposed);
  skeleton.variant = fmt::format("{}_{}{}_{}_{}x{}_c{}x{}", ptx_type(step.product.a.dtype), a_k_major ? 'k' : 'm',
                                 b.transposed ? 'n' : 'k', config.ping_pong ? "pingpong" : "coop", config.tile_rows,
                                 config.tile_columns, config.cluster_rows, config.cluster_columns);
  if (kernel.summation.promotes) skeleton.variant += kernel.shared.scale_bytes > 0 ? "_block_scaled" : "_promoted";
  if (is_quantizing(step.product)) skeleton.variant += "_quantize";
  skeleton.define_axes(step.product);
  return skeleton;
}

Skeleton skeleton_of(const MapKernel& kernel, const Step& step) {
  Skeleton skeleton{.name = "map", .variant = fmt::format("{}x{}", kernel.tile_rows, kernel.tile_width)};
  skeleton.define("tile_rows", kernel.tile_rows);
  skeleton.define("tile_width", kernel.tile_width);
  skeleton.define("run", kernel.run);
  skeleton.define("rows_per_thread", kernel.rows_per_thread);
  skeleton.define("rows_in_flight", kernel.rows_in_flight);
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
extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(
    const __grid_constant__ Geometry geometry, const __grid_constant__ Array<Strided, {tensors}> tensors,
    const __grid_constant__ Array<TensorMap, {maps}> maps) {{
  {skeleton}_kernel<Config, Epilogue>({{geometry, tensors.items, maps.items}});
}}

}}  // namespace gemmsmith::device
)",
      fmt::arg("skeleton", skeleton.name), fmt::arg("members", skeleton.members),
      fmt::arg("epilogue", epilogue_source(step)), fmt::arg("threads", step.shape.threads), fmt::arg("name", name),
      fmt::arg("tensors", step.tensors.size()),
      fmt::arg("maps", map_count(step) + std::ranges::count_if(
                                             step.tensors, [](const KernelTensor& t) { return t.edge.has_value(); })));
  return {std::move(name), std::move(text)};
}

}  // namespace gemmsmith::cuda
