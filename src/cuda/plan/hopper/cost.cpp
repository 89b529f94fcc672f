#include "cuda/plan/hopper/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

/// The greatest of several limits, and somewhat more where they are close.
template <class... Times>
double soft_maximum(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

/// Lines that straddle sectors or cache lines, and short lines, take more requests for the same bytes.
double request_factor(const KernelTensor& operand) {
  const Box box = operand.box.value_or(Box{operand.access == Access::staged_transposed, 128});
  const problem::Matrix& matrix = operand.matrix;
  const std::int64_t pitch = (box.transposed ? matrix.column_stride : matrix.row_stride) * size_of(matrix.dtype);
  const double alignment = pitch % 128 == 0 ? 1 : pitch % 32 == 0 ? pitch_of_32_bytes : pitch_of_16_bytes;
  return alignment * (box.line_bytes == 128 ? 1 : box.line_bytes == 64 ? line_of_64_bytes : line_of_32_bytes);
}

}  // namespace

CostModel::CostModel(const Kernel& kernel, const problem::Product& product, const Target& target, const Costs& costs)
    : costs_(&costs),
      kernel_(&kernel),
      config_(kernel.config),
      summation_(kernel.summation),
      ragged_(ragged_axis(product)),
      operand_bytes_(size_of(product.a.dtype)),
      a_bytes_(bytes_per_element(product, true)),
      weight_bytes_(bytes_per_element(product, false)),
      expands_(expands(product)),
      density_(product.is_sparse() ? 0.5 : 1),
      clusters_(target.clusters_of(config_.cluster_size())),
      gather_(gathers(product) ? gather_per_line : 0),
      stalls_(ragged_ == device::Ragged::rows && kernel.stages <= 3 ? ragged_in_three_stages : 1),
      latency_(product.is_sparse()                                    ? sparse_step_latency
               : product.a_scales || summation_.columns_per_scale > 0 ? scaled_step_latency
               : summation_.promotes                                  ? promoted_step_latency
                                                                      : costs_->step_latency),
      per_row_of_a_(request_factor(kernel.tensors.a()) * density_),
      b_lines_(config_.tile_columns * request_factor(kernel.tensors.first_panel())),
      instructions_(kernel.epilogue_instructions) {
  const auto add = [&](const KernelTensor& port, double& total) {
    if (port.access != Access::direct && !port.box) return;
    const double bytes = 1.0 * size_of(port.matrix.dtype) * port.lanes / product.epilogue.acc_lanes;
    total += bytes;
    if (port.box && port.box->line_bytes <= 32) short_line_bytes_ += bytes;
  };
  for (const KernelTensor& input : kernel.tensors.inputs) add(input, input_bytes_);
  for (const KernelTensor& output : kernel.tensors.outputs) add(output, output_bytes_);
}

CostModel::Lines CostModel::lines_of(std::int64_t rows) const {
  if (ragged_ != device::Ragged::rows) {
    return {static_cast<double>(ceil_div(rows, config_.tile_rows * config_.cluster_rows)), 1.0 * config_.tile_rows};
  }
  // Rounding up adds half a unit to the mean of numbers that vary.
  const double slabs = 1.0 * config_.tile_rows / device::slab_rows;
  const double layers = std::max(static_cast<double>(rows) / (device::slab_rows * config_.cluster_rows) + 0.5, 1.0);
  const double count = std::max((layers + (slabs - 1) / 2) / slabs, 1.0);
  return {count, layers / count * device::slab_rows};
}

double CostModel::k_step(double height, double load, bool has_partial_tiles) const {
  const double a_lines = height * per_row_of_a_;
  const double wgmmas = 1.0 * config_.tile_columns / summation_.wgmma_columns;
  const double per_row =
      std::max(costs_->tensor_per_element * config_.tile_columns * density_,
               costs_->shared_per_element * (config_.tile_columns + wgmmas * costs_->shared_columns_of_a) *
                   std::sqrt(density_)) *
      (summation_.promotes && wgmmas == 1 ? one_promotion_per_step : 1) *
      (density_ < 1 && config_.tile_rows <= 128 ? one_sparse_slab : 1);
  const double multiply = per_row * height * (1 + costs_->throttle_at_full_load * load * load);
  const double requested = a_lines / config_.cluster_columns + b_lines_ / config_.cluster_rows;
  const double l2 =
      costs_->l2_per_line * reference_sms * load * requested * (has_partial_tiles ? costs_->partial_tile_factor : 1);
  const double step = soft_maximum(multiply, latency_, expands_ ? expand_per_column * config_.tile_columns : 0,
                                   costs_->sm_per_line * (a_lines + b_lines_), l2);
  const double shared_lines =
      (config_.cluster_columns > 1 ? height * density_ : 0) + (config_.cluster_rows > 1 ? config_.tile_columns : 0);
  return stalls_ * std::max(step, costs_->multicast_per_line * shared_lines * load) + gather_ * height;
}

double CostModel::all_tiles(double multiply, double waves, double load, double height, double live_area) const {
  const double arithmetic =
      costs_->per_instruction * instructions_ * (config_.ping_pong ? height / config_.tile_rows : 1);
  const double epilogue =
      arithmetic + (costs_->store_per_byte * output_bytes_ * load + costs_->load_per_byte * input_bytes_ +
                    (config_.ping_pong ? costs_->short_line_per_byte * short_line_bytes_ : 0)) *
                       live_area;
  if (!config_.ping_pong) return waves * (multiply + epilogue);
  const double unhidden =
      costs_->unhidden_instructions * arithmetic / 2 +
      (costs_->unhidden_store_per_byte * output_bytes_ + costs_->unhidden_load_per_byte * input_bytes_) * live_area;
  // A group's next turn cannot come before its epilogue has ended.
  const double period = std::sqrt(soft_maximum(std::pow(multiply, 2), std::pow((multiply + epilogue) / 2, 2)));
  return multiply + epilogue + (waves - 1) * (period + unhidden);
}

CostModel::Width CostModel::best_width(const Sizes& sizes) const {
  Width best{config_.tile_columns, one_launch(sizes)};
  for (const int columns : kernel_->narrower) {
    CostModel narrower = *this;
    narrower.config_.tile_columns = narrower.summation_.wgmma_columns = columns;
    narrower.b_lines_ *= 1.0 * columns / config_.tile_columns;
    narrower.instructions_ *= 1.0 * columns / config_.tile_columns;
    if (const double time = narrower.one_launch(sizes); time < best.microseconds) best = {columns, time};
  }
  return best;
}

Cost CostModel::cost(const Sizes& sizes) const {
  if (!kernel_->splits_k) return {best_width(sizes).microseconds};
  const double tiles =
      static_cast<double>(sizes.batch * ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns)) *
      lines_of(sizes.rows).count;
  return fastest_split(sizes, operand_bytes_, clusters_ / tiles, [&](const Sizes& part) { return one_launch(part); });
}

double CostModel::one_launch(const Sizes& sizes) const {
  const auto [down, height] = lines_of(sizes.rows);
  const auto across = static_cast<double>(ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns));
  const double tiles = static_cast<double>(sizes.batch) * down * across;
  const bool tiles_differ =
      ragged_ == device::Ragged::depth || (ragged_ == device::Ragged::rows && sizes.rows > rows_limit::equal_groups);
  const double waves = tiles_differ && tiles > clusters_ ? tiles / clusters_ + 0.5 : std::ceil(tiles / clusters_);
  const double load = tiles * config_.cluster_size() / waves / reference_sms;
  const bool has_partial_rows =
      ragged_ != device::Ragged::rows && sizes.rows > config_.tile_rows && sizes.rows % config_.tile_rows != 0;
  const double multiply =
      static_cast<double>(ceil_div(sizes.depth * operand_bytes_, device::line_bytes)) *
      k_step(height, load, has_partial_rows || (!config_.swapped && sizes.columns % config_.tile_columns != 0));

  const auto rows = static_cast<double>(sizes.rows);
  const auto columns = static_cast<double>(sizes.columns);
  const double live_area = std::min(rows, height) * config_.tile_columns;
  const auto reads = [&](double readers) { return 1 + costs_->reread_share * (1 - 1 / readers); };
  const double per_k = a_bytes_ * rows * reads(across) + weight_bytes_ * columns * reads(down);
  const double bytes = static_cast<double>(sizes.depth) * per_k + (input_bytes_ + output_bytes_) * rows * columns;
  const double memory = static_cast<double>(sizes.batch) * bytes / memory_bytes_per_microsecond;
  const double start = launch_latency + (config_.cluster_size() > 1 ? costs_->cluster_launch : 0) +
                       costs_->fill_per_line * (config_.tile_rows + config_.tile_columns);
  const double compute = all_tiles(multiply, waves, load, height, live_area);
  if (config_.swapped && sizes.columns <= rows_limit::weight_stream)
    return costs_->swap_of_few_rows * (start + soft_maximum(compute, memory));
  if (sizes.rows > rows_limit::weight_stream)
    return start + soft_maximum(compute, memory) * (config_.swapped && waves > 1 ? costs_->swap_in_waves : 1);
  // Few rows leave the tensor cores time to catch up with a stream of weights.
  const bool has_groups = ragged_ == device::Ragged::rows;
  // How many groups get a row is unknown, and so is how full the last of several waves will be.
  const double filled = has_groups && sizes.batch > few_groups ? tiles / (tiles + clusters_ / 2.0) : load;
  const double idle = 1 - filled / (sizes.rows <= device::slab_rows ? config_.cluster_rows : 1);
  const StreamCost cost =
      has_groups ? grouped_stream
                 : StreamCost{costs_->idle_in_only_wave, costs_->idle_in_last_wave, costs_->unhidden_compute, 0};
  return start +
         std::max(compute, memory * (1 + (waves > 1 ? cost.idle_in_last_wave : cost.idle_in_only_wave) * idle)) +
         cost.unhidden_compute * compute + (waves > 1 ? cost.second_tile : 0);
}

}  // namespace gemmsmith::cuda::hopper
