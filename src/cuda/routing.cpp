#include "cuda/routing.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "cuda/device/routing/parameters.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {
namespace {

using device::u32;

/// The first `axes` axes number the lines. Those that one stride can walk are merged.
device::Lines lines_of(const TensorView& tensor, int axes) {
  device::Lines lines{tensor.data, axes < tensor.shape.size() ? tensor.strides[axes] : 0, 0, {}, {}};
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] <= 1) continue;
    const int last = lines.axes - 1;
    if (last >= 0 && tensor.strides[axis] == lines.sizes[last] * lines.strides[last]) {
      lines.sizes[last] *= tensor.shape[axis];
    } else {
      lines.sizes[lines.axes] = tensor.shape[axis];
      lines.strides[lines.axes++] = tensor.strides[axis];
    }
  }
  lines.axes = std::max(lines.axes, 1);
  return lines;
}

device::Lines token_lines(const TensorView& tensor) { return lines_of(tensor, tensor.shape.size() - 1); }
device::Lines element_lines(const TensorView& tensor) { return lines_of(tensor, tensor.shape.size()); }

Skeleton routing_skeleton(std::string_view name, std::string_view variant, bool nested) {
  Skeleton skeleton{name, fmt::format("routing/{}.cuh", name), fmt::format("_{}{}", variant, nested ? "_nested" : "")};
  skeleton.define("nested", nested);
  return skeleton;
}

device::SumOver sum_over(const RouteOptions& options) {
  if (options.renormalize || options.softmax == Softmax::after) return device::SumOver::chosen;
  return options.softmax == Softmax::before ? device::SumOver::all : device::SumOver::none;
}

device::RouteParameters route_parameters(const TensorView& logits, const Routing& out, const RouteOptions& options) {
  return {.logits = token_lines(logits),
          .ids = token_lines(out.ids),
          .weights = token_lines(out.weights),
          .tokens = static_cast<u32>(element_count(logits.shape) / logits.shape[-1]),
          .experts = static_cast<u32>(logits.shape[-1]),
          .top_k = static_cast<u32>(out.ids.shape[-1]),
          .term = options.sigmoid                    ? device::RouteTerm::sigmoid
                  : options.softmax != Softmax::none ? device::RouteTerm::exponential
                                                     : device::RouteTerm::logit,
          .sum_over = sum_over(options),
          .scale = options.scale,
          .bias = options.bias ? static_cast<const float*>(options.bias->data) : nullptr,
          .bias_step = options.bias ? options.bias->strides[0] : 0,
          .groups = static_cast<u32>(options.groups.value_or(1)),
          .top_groups = static_cast<u32>(options.top_groups.value_or(1)),
          .group_size = static_cast<u32>(logits.shape[-1] / options.groups.value_or(1)),
          .scores_are_shares = options.softmax == Softmax::before};
}

device::SortParameters sort_parameters(const TensorView& ids, const SortedSlots& out, const SortGrid& grid,
                                       std::byte* workspace) {
  return {.ids = element_lines(ids),
          .rows = element_lines(out.rows),
          .offsets = element_lines(out.offsets),
          .tokens = element_lines(out.tokens),
          .slots = element_lines(out.slots.value_or(TensorView())),
          .counts = reinterpret_cast<u32*>(workspace),
          .slot_count = static_cast<u32>(element_count(ids.shape)),
          .top_k = static_cast<u32>(ids.shape[-1]),
          .experts = static_cast<u32>(out.offsets.shape[0] - 1),
          .chunks = static_cast<u32>(grid.chunks),
          .bins = static_cast<u32>(grid.bins),
          .run = static_cast<u32>(grid.run),
          .only_counts = false};
}

}  // namespace

KernelSource route_source(DType logits, std::int64_t experts, bool nested, bool steered) {
  constexpr std::uint64_t most_held = 16;
  const std::uint64_t per_lane = ceil_div(experts, device::warp_size);
  const std::uint64_t held = std::min(std::bit_ceil(per_lane), most_held);
  const u32 infinity = logits == DType::float32 ? 0x7F800000 : logits == DType::bfloat16 ? 0x7F80 : 0x7C00;
  const std::string variant = fmt::format("{}_{}{}{}", to_string(logits), held * device::warp_size,
                                          per_lane > held ? "_and_more" : "", steered ? "_steered" : "");
  Skeleton skeleton = routing_skeleton("route", variant, nested);
  skeleton.define_type("Element", to_string(logits));
  skeleton.define_type("Key", size_of(logits) == 2 && !steered ? "u32" : "u64");
  skeleton.members += fmt::format("  static constexpr u32 infinity = {:#X};\n", infinity);
  skeleton.define("held", held).define("has_more", per_lane > held).define("steered", steered);
  return plain_source(skeleton, "RouteParameters", device::route_threads);
}

void route(const TensorView& logits, const Routing& out, const RouteOptions& options, Stream stream) {
  device::RouteParameters parameters = route_parameters(logits, out, options);
  const bool nested = std::max({parameters.logits.axes, parameters.ids.axes, parameters.weights.axes}) > 1;
  const Launchable kernel(route_source(logits.dtype, parameters.experts, nested, options.bias || options.groups),
                          {device::route_threads}, logits.device.index);
  kernel.run(ceil_div(parameters.tokens, device::route_threads / device::warp_size), &parameters, stream);
}

KernelSource sort_source(DType ids, bool nested) {
  Skeleton skeleton = routing_skeleton("sort_by_expert", to_string(ids), nested);
  skeleton.define_type("Index", ids == DType::int64 ? "i64" : "int");
  return plain_source(skeleton, "SortParameters", device::sort_threads);
}

KernelSource few_slots_source(DType ids, std::int64_t experts, bool nested) {
  const int bits = experts < 256 ? 8 : experts < 1024 ? 10 : 16;
  Skeleton skeleton = routing_skeleton("sort_few_slots", fmt::format("{}_{}", to_string(ids), (1 << bits) - 1), nested);
  skeleton.define_type("Index", ids == DType::int64 ? "i64" : "int");
  skeleton.define("expert_bits", bits);
  return plain_source(skeleton, "SortParameters", device::few_slots_threads);
}

SortGrid::SortGrid(std::int64_t slots, std::int64_t experts) {
  // Scattered stores bound a block's speed, and every block reads the counts of every chunk.
  constexpr std::int64_t most_in_one_launch = 2048;
  constexpr std::int64_t least_chunk = 1024;
  constexpr std::int64_t most_blocks = 128;
  ranges = ceil_div(experts + 1, device::sort_threads - 1);
  bins = ceil_div(experts + 1, ranges) + 1;
  chunks = slots <= most_in_one_launch ? 1 : std::min(ceil_div(slots, least_chunk), most_blocks / ranges);
  run = round_up(ceil_div(slots, chunks * device::sort_warps), device::warp_size);
}

std::size_t SortGrid::workspace_bytes() const { return chunks > 1 ? ranges * chunks * bins * sizeof(u32) : 0; }

void sort_by_expert(const TensorView& ids, const SortedSlots& out, std::byte* workspace, Stream stream) {
  const SortGrid grid(element_count(ids.shape), out.offsets.shape[0] - 1);
  device::SortParameters parameters = sort_parameters(ids, out, grid, workspace);
  const bool nested = std::max(parameters.ids.axes, parameters.rows.axes) > 1;
  if (parameters.slot_count <= device::few_slots) {
    const Launchable kernel(few_slots_source(ids.dtype, parameters.experts, nested), {device::few_slots_threads},
                            ids.device.index);
    const std::int64_t jobs = parameters.slot_count + parameters.experts + 1;
    return kernel.run(ceil_div(jobs, device::few_slots_threads), &parameters, stream);
  }
  const Launchable kernel(sort_source(ids.dtype, nested), {device::sort_threads}, ids.device.index);
  for (const bool only_counts : {true, false}) {
    parameters.only_counts = only_counts;
    if (grid.chunks > 1 || !only_counts) kernel.run(grid.ranges * grid.chunks, &parameters, stream);
  }
}

KernelSource scatter_source(DType terms, DType out) {
  Skeleton skeleton{"scatter", "routing/scatter.cuh", fmt::format("_{}_{}", to_string(terms), to_string(out))};
  skeleton.define_type("Term", to_string(terms));
  skeleton.define_type("Sum", to_string(out));
  return plain_source(skeleton, "ScatterParameters", device::scatter_threads);
}

void scatter(const problem::Scatter& job, std::byte* workspace, Stream stream) {
  // Every block reads all the indices, so there are only enough blocks to fill a large GPU.
  constexpr std::int64_t wanted_blocks = 512;
  const std::int64_t rows = job.out.shape[0], index_bytes = size_of(job.rows.dtype);
  const std::int64_t rows_per_block = std::min<std::int64_t>(ceil_div(rows, wanted_blocks), device::scatter_most_rows);
  device::ScatterParameters parameters{.rows = {static_cast<const device::u8*>(job.rows.data), index_bytes, 0,
                                                index_bytes == 8 ? 1U : 0U, static_cast<u32>(rows)},
                                       .terms = job.terms.data,
                                       .term_row_stride = job.terms.strides[0],
                                       .term_column_stride = job.terms.strides[1],
                                       .weights = job.weights ? static_cast<const float*>(job.weights->data) : nullptr,
                                       .out = job.out.data,
                                       .next = reinterpret_cast<u32*>(workspace),
                                       .slots = static_cast<u32>(element_count(job.rows.shape)),
                                       .top_k = static_cast<u32>(job.rows.shape[1]),
                                       .columns = static_cast<u32>(job.out.shape[1]),
                                       .rows_per_block = static_cast<u32>(rows_per_block)};
  const Launchable kernel(scatter_source(job.terms.dtype, job.out.dtype), {device::scatter_threads},
                          job.out.device.index);
  kernel.run(ceil_div(rows, rows_per_block), &parameters, stream);
}

KernelSource put_source() { return plain_source({"put", "routing/put.cuh"}, "PutParameters", device::put_threads); }

void put(const problem::Put& job, Stream stream) {
  device::PutParameters parameters{static_cast<const device::u16*>(job.values.data),
                                   static_cast<const u32*>(job.columns.data),
                                   static_cast<device::u16*>(job.out.data),
                                   job.out.strides[0],
                                   static_cast<u32>(job.out.shape[0]),
                                   static_cast<u32>(job.out.shape[1])};
  const Launchable kernel(put_source(), {device::put_threads}, job.out.device.index);
  kernel.run(ceil_div(job.out.shape[0], device::put_threads), &parameters, stream);
}

}  // namespace gemmsmith::cuda
