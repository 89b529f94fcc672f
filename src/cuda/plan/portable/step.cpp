#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/block_scales.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/portable/kernel.hpp"

namespace gemmsmith::cuda::portable {
namespace {

using problem::Matrix;
using problem::Product;

constexpr int run = 8;

/// Whether a thread needs about as many registers for other things as for its sums and operands.
bool is_heavy(const Product& product) {
  return promotes(product) || is_full_float32(product) || product.is_sparse() || product.scaled_kind;
}

StageLayout lay_out_stage(const Config& config, const Product& product) {
  const bool sparse_b = !product.b_positions.empty();
  const int sparse_lines = product.a_positions ? config.tile_rows : sparse_b ? config.tile_columns : 0;
  StageLayout stage;
  stage.b_values = config.tile_rows * device::line_bytes / (product.a_positions ? 2 : 1);
  stage.positions = stage.b_values + config.tile_columns * device::line_bytes / (sparse_b ? 2 : 1);
  stage.scales = stage.positions + position_bytes(product, sparse_lines);
  const int scales = product.scaled_kind ? scale_words(product) * (config.tile_rows + config.tile_columns)
                                         : (product.a_scales ? config.tile_rows : 0) +
                                               (has_column_scales(product) ? config.tile_columns : 0);
  stage.bytes = static_cast<int>(round_up(stage.scales + 4 * scales, device::line_bytes));
  return stage;
}

/// Three stages hide the latency of the L2 cache. Small tiles mostly wait for memory, and take more.
int choose_stages(int stage_bytes, const Target& target) {
  constexpr int bytes_in_flight = 72 * 1024;
  return std::min(std::clamp(bytes_in_flight / stage_bytes, 3, 6), target.shared_bytes / stage_bytes);
}

Runs choose_runs(const Config& config, const Product& product) {
  constexpr int long_code = 100;
  const auto is_matrix = [](const Matrix& input) { return input.row_stride != 0 && input.column_stride != 0; };
  const bool waits_for_memory = std::ranges::any_of(product.inputs, is_matrix) && product.epilogue.acc_lanes == 1 &&
                                product.inputs.size() <= 4 && std::ssize(product.epilogue.code) <= long_code;
  const int rows = waits_for_memory ? 2 : 1;
  return {.run = run,
          .rows_per_thread = reduces_rows(product) ? device::piece_rows : rows,
          .tile_rows = config.tile_rows,
          .tile_width = config.tile_columns / product.epilogue.acc_lanes,
          .rows_in_flight = rows};
}

/// The tiles in work at one time make about a square, which reads the least of both operands.
Bands choose_bands(const Config& config, const Target& target) {
  return {static_cast<int>(std::sqrt(1.0 * target.sms * config.tile_columns / config.tile_rows)) + 1, false};
}

Skeleton make_skeleton(const Kernel& kernel, const Product& product, const Runs& runs, const Target& target) {
  const auto& [rows, columns, down, across, asked_stages, is_block_scaled] = kernel.config;
  const bool sparse_b = !product.b_positions.empty();
  const auto [a_k_major, b_k_major] = k_majors(product);
  bool a_has_whole_packets = true, b_has_whole_packets = true;
  for (const auto& [a, b] : segments_of(product)) {
    a_has_whole_packets &= has_whole_packets(a_k_major ? a : a.transposed());
    b_has_whole_packets &= has_whole_packets(b_k_major ? b.front().transposed() : b.front());
  }
  Skeleton skeleton{"portable"};
  skeleton.define_stages(product, fmt::format("{}x{}_w{}x{}", rows, columns, down, across), kernel.splits_k);
  skeleton.define_runs(runs);
  skeleton.define("tile_columns", columns).define("share_rows", rows);
  skeleton.define("cluster_rows", 1).define("cluster_columns", 1).define("elastic", false);
  skeleton.define("joins_in_cluster", false);
  skeleton.define("warps_down", down).define("warps_across", across).define("lanes", product.epilogue.acc_lanes);
  skeleton.define("a_has_whole_packets", a_has_whole_packets).define("b_has_whole_packets", b_has_whole_packets);
  skeleton.define("sparse_b", sparse_b).define("is_tf32x3", is_full_float32(product));
  skeleton.define("stages", kernel.stages).define("stage_bytes", kernel.stage.bytes);
  skeleton.define("b_values", kernel.stage.b_values).define("positions", kernel.stage.positions);
  skeleton.define("scales", kernel.stage.scales).define("scales_columns", has_column_scales(product));
  skeleton.define("groups_per_packet", scales_weights(product) ? groups_per_packet(product, b_k_major) : 0);
  skeleton.define("scale_words", scale_words(product));
  if (is_block_scaled) skeleton.define_kind(product);
  if (is_block_scaled && target.is_modelled()) skeleton.model = {"scaled_mma.cuh"};
  const auto [a, b] = multiplied_types(product);
  skeleton.define_mma({sparse_b ? b : a, sparse_b ? a : b, product.is_sparse()});
  return skeleton;
}

}  // namespace

bool can_expand(const Config& config, const Product& product) {
  const int per_panel = config.tile_columns / static_cast<int>(product.b.size());
  const bool has_registers = config.accumulators() <= 64 || config.threads() >= 2 * config.tile_columns;
  return has_registers && (has_whole_packets(product.b.front().transposed()) || per_panel % device::stage_depth == 0);
}

std::optional<Kernel> fit(const Config& config, const Product& product, bool splits_k, const Target& target,
                          std::string_view* misfit) {
  const auto refuse = [&](std::string_view why) {
    if (misfit != nullptr) *misfit = why;
    return std::nullopt;
  };
  if (config.tile_columns < run * product.epilogue.acc_lanes)
    return refuse("each part of a split tile needs 8 columns");
  if (is_heavy(product) && config.accumulators() > 64)
    return refuse(
        "promoted sums, scales of blocks, float32 at full precision and sparse operands leave a thread room for 64 "
        "accumulators");
  if (expands(product) && !can_expand(config, product)) return refuse("it leaves no room to expand B");
  if (product.batch_invariant && !is_invariant(config.tile_columns, product))
    return refuse("a reduction along rows is batch invariant only with tiles of 128 columns");

  const StageLayout stage = lay_out_stage(config, product);
  const int stages = config.stages.value_or(choose_stages(stage.bytes, target));
  const int shared_bytes = std::max(stages * stage.bytes, 4 * config.tile_rows * config.tile_columns);
  if (stages < 2 || shared_bytes > target.shared_bytes)
    return refuse("its stages, or its sums, do not fit this GPU's shared memory");
  const Kernel sharing{config, splits_k, stages, stage, shared_bytes};
  Kernel alone = sharing;
  alone.runs_alone = true;
  return cost_of(alone, product, target).microseconds < cost_of(sharing, product, target).microseconds ? alone
                                                                                                       : sharing;
}

Step make_step(const Kernel& kernel, const Product& product, const Strategy& strategy, const Target& target) {
  const Config& config = kernel.config;
  const Runs runs = choose_runs(config, product);
  const auto [a_k_major, b_k_major] = k_majors(product);
  KernelTensors tensors = product_tensors(product);
  for (auto& [a, b] : tensors.segments) {
    a.access = a_k_major ? Access::staged : Access::staged_transposed;
    for (KernelTensor& panel : b) panel.access = b_k_major ? Access::staged : Access::staged_transposed;
  }
  access_by_runs(tensors, run);

  device::Geometry geometry =
      make_geometry(product, config.tile_rows, runs.tile_width, strategy.bands.value_or(choose_bands(config, target)));
  count_steps(product, geometry);
  Step step{.config = config.name(),
            .kernel = make_skeleton(kernel, product, runs, target),
            .product = product,
            .tensors = std::move(tensors),
            .shape = {.threads = config.threads(), .shared_bytes = kernel.shared_bytes, .persistent = false},
            .geometry = geometry,
            .tile_width = runs.tile_width,
            .clusters = target.limited ? target.sms : INT32_MAX,
            .spaced_bytes = kernel.runs_alone ? target.shared_bytes : 0};
  apply(divide_all(geometry.order.count, geometry.k_steps, strategy.splits.value_or(1)),
        config.tile_rows * config.tile_columns, step);
  return step;
}

}  // namespace gemmsmith::cuda::portable
