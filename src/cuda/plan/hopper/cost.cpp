#include "cuda/plan/hopper/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/operand_formats.hpp"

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

/// 128 bytes over those that a cluster reads of each k, or 0 if the operand is contiguous along K.
double narrowness(const KernelTensor& operand, int extent) {
  return operand.access == Access::staged_transposed ? 128.0 / extent / size_of(operand.matrix.dtype) : 0;
}

}  // namespace

CostModel::CostModel(const Kernel& kernel, const problem::Product& product, const Target& target, const Costs& costs)
    : costs_(&costs),
      config_(kernel.config),
      splits_k_(kernel.splits_k),
      stage_area_(kernel.shared.inputs),
      narrower_(kernel.narrower),
      summation_(kernel.summation),
      ragged_(ragged_axis(product)),
      operand_bytes_(size_of(product.a.dtype)),
      a_bytes_(bytes_per_element(product, true)),
      weight_bytes_(bytes_per_element(product, false)),
      density_(product.is_sparse() ? 0.5 : 1),
      target_(target),
      clusters_(target.clusters_of(config_.cluster_size())),
      products_(terms_of(product) > 1 ? terms_slowness : 1),
      gather_(gathers(product) ? gather_per_line : 0),
      stalls_(ragged_ == device::Ragged::rows && kernel.stages <= 3 ? ragged_in_three_stages : 1),
      latency_(product.is_sparse()                                    ? sparse_step_latency
               : terms_of(product) > 1                                ? terms_step_latency
               : product.a_scales || summation_.columns_per_scale > 0 ? scaled_step_latency
               : summation_.promotes                                  ? promoted_step_latency
                                                                      : costs_->step_latency),
      per_row_of_a_(request_factor(kernel.tensors.a()) * density_),
      b_lines_(config_.tile_columns * request_factor(kernel.tensors.first_panel()) * b_line_bytes(product) /
               device::line_bytes),
      a_narrowness_(narrowness(kernel.tensors.a(), config_.tile_rows * config_.cluster_rows)),
      b_narrowness_(narrowness(kernel.tensors.first_panel(), config_.tile_columns * config_.cluster_columns)),
      instructions_(kernel.epilogue_instructions) {
  const auto add = [&](const KernelTensor& port, double& total) {
    if (port.access != Access::direct && port.access != Access::shifted && !port.box) return;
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
      (products_ > 1                        ? products_
       : summation_.promotes && wgmmas == 1 ? one_promotion_per_step
                                            : 1) *
      (density_ < 1 && config_.tile_rows <= 128 ? one_sparse_slab : 1);
  const double requested = a_lines / config_.cluster_columns + b_lines_ / config_.cluster_rows;
  const double throttle = costs_->throttle_at_full_load + costs_->throttle_for_a * 128 / summation_.wgmma_columns;
  const double multiply =
      per_row * height * (1 + throttle * load * load) + costs_->throttle_per_line * requested * load * load;
  const double l2 =
      costs_->l2_per_line * reference_sms * load * requested * (has_partial_tiles ? costs_->partial_tile_factor : 1);
  const double step = soft_maximum(multiply, latency_ + (products_ > 1 ? multiply * device::slab_rows / height : 0),
                                   costs_->sm_per_step + costs_->sm_per_line * (a_lines + b_lines_), l2);
  const double shared_lines =
      (config_.cluster_columns > 1 ? height * density_ : 0) + (config_.cluster_rows > 1 ? config_.tile_columns : 0);
  return stalls_ * std::max(step, costs_->multicast_per_line * shared_lines * load) + gather_ * height;
}

double CostModel::all_tiles(double multiply, double waves, double load, double height, double live_area) const {
  const double arithmetic =
      costs_->per_instruction * instructions_ * (config_.ping_pong ? height / config_.tile_rows : 1);
  // Two groups that only store together hide what short lines cost.
  const double short_lines = config_.ping_pong || input_bytes_ > 0 ? short_line_bytes_ : 0;
  const double epilogue = costs_->tile_latency + costs_->per_sum * config_.accumulators() + arithmetic +
                          (costs_->store_per_byte * output_bytes_ * load + costs_->load_per_byte * input_bytes_ +
                           costs_->short_line_per_byte * short_lines) *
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
  CostModel narrower = *this;
  for (const int columns : narrower_) {
    narrower.config_.tile_columns = narrower.summation_.wgmma_columns = columns;
    narrower.b_lines_ = b_lines_ * columns / config_.tile_columns;
    narrower.instructions_ = instructions_ * columns / config_.tile_columns;
    if (const double time = narrower.one_launch(sizes); time < best.microseconds) best = {columns, time};
  }
  return best;
}

double CostModel::tiles_of(const Sizes& sizes) const {
  return static_cast<double>(sizes.batch * ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns)) *
         lines_of(sizes.rows).count;
}

Cost CostModel::cost(const Sizes& sizes, std::optional<int> splits) const {
  if (!splits_k_) return {best_width(sizes).microseconds};
  const std::int64_t steps = ceil_div(sizes.depth * operand_bytes_, device::line_bytes);
  const double tiles = tiles_of(sizes);
  const double last = ragged_ != device::Ragged::none ? tiles : std::fmod(tiles - 1, clusters_) + 1;
  const std::vector<int> counts = splits                     ? std::vector{*splits}
                                  : config_.joins_in_cluster ? std::vector{2, 3, 4, 5, 6, 7, 8}
                                                             : likely_splits(clusters_ / last, steps);
  Cost best{INFINITY};
  for (const int parts : counts) {
    const bool is_usable = splits || divide_all(1, steps, parts).parts == parts;
    if (!is_usable && parts > 2) continue;
    if (config_.joins_in_cluster &&
        (!cluster_misfit(config_, stage_area_, parts).empty() || (target_.limited && tiles * parts > clusters_)))
      continue;
    if (const double time = one_launch(sizes, parts); time < best.microseconds) best = {time, parts};
  }
  return best;
}

double CostModel::join(const Division& division, double live_area) const {
  if (division.parts == 1) return 0;
  const double sent = 1 - 1.0 / division.long_parts;
  if (config_.joins_in_cluster)
    return costs_->cluster_join + costs_->cluster_part * division.parts +
           (costs_->cluster_send * sent + costs_->cluster_read * (division.parts - 1)) * live_area;
  const auto [rounds, reads] = join_work(division.parts);
  return costs_->join_round * rounds + (costs_->join_store * sent * rounds + costs_->join_read * reads) * live_area;
}

double CostModel::one_launch(const Sizes& sizes, int parts) const {
  const auto [down, height] = lines_of(sizes.rows);
  const auto across = static_cast<double>(ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns));
  const std::int64_t steps = std::max<std::int64_t>(ceil_div(sizes.depth * operand_bytes_, device::line_bytes), 1);
  const double whole = tiles_of(sizes);
  const Division division = division_of(config_, ragged_, std::llround(std::ceil(whole)), clusters_, steps, parts);
  const double clusters =
      config_.joins_in_cluster
          ? std::max(target_.clusters_of(config_.cluster_size() * division.parts), 1) * division.parts
          : clusters_;
  // Short parts take no wave of their own.
  const double tiles = division.whole_tiles > 0
                           ? whole + static_cast<double>(division.split_tiles * (division.long_parts - 1))
                           : whole * division.long_parts;
  const bool tiles_differ =
      ragged_ == device::Ragged::depth || (ragged_ == device::Ragged::rows && sizes.rows > rows_limit::equal_groups);
  const double waves = tiles_differ && tiles > clusters ? tiles / clusters + 0.5 : std::ceil(tiles / clusters);
  // The waves' mean share of K.
  const double whole_waves = division.parts > 1 ? static_cast<double>(division.whole_tiles) / clusters : waves;
  const double share =
      (whole_waves + (waves - whole_waves) * static_cast<double>(division.steps) / static_cast<double>(steps)) / waves;
  const double load = whole * config_.cluster_size() / (waves * share) / reference_sms;
  const bool has_partial_rows =
      ragged_ != device::Ragged::rows && sizes.rows > config_.tile_rows && sizes.rows % config_.tile_rows != 0;
  const double multiply =
      static_cast<double>(steps) * share *
      k_step(height, load, has_partial_rows || (!config_.swapped && sizes.columns % config_.tile_columns != 0));

  const auto rows = static_cast<double>(sizes.rows);
  const auto columns = static_cast<double>(sizes.columns);
  const double live_area = std::min(rows, height) * config_.tile_columns;
  const auto reads = [&](double readers) { return 1 + costs_->reread_share * (1 - 1 / readers); };
  const double per_k = a_bytes_ * rows * reads(across) * (1 + costs_->narrow_reads * a_narrowness_) +
                       weight_bytes_ * columns * reads(down) * (1 + costs_->narrow_reads * b_narrowness_);
  const double bytes = static_cast<double>(sizes.depth) * per_k + (input_bytes_ + output_bytes_) * rows * columns;
  const double memory = static_cast<double>(sizes.batch) * bytes / memory_bytes_per_microsecond;
  const double start = launch_latency + (config_.elastic ? costs_->elastic_start : 0) +
                       (config_.cluster_size() > 1 || config_.joins_in_cluster ? costs_->cluster_launch : 0) +
                       join(division, live_area) * (waves - whole_waves) +
                       costs_->fill_per_line * (config_.tile_rows + config_.tile_columns);
  const double compute = all_tiles(multiply, waves, load, height, live_area) * (splits_k_ ? split_margin : 1);
  const std::int64_t tokens = config_.swapped ? sizes.columns : sizes.rows;
  const bool has_groups = ragged_ == device::Ragged::rows;
  const StreamCost cost = has_groups ? grouped_stream
                                     : StreamCost{costs_->idle_in_only_wave, costs_->idle_in_last_wave,
                                                  costs_->unhidden_compute, costs_->second_tile};
  const double fixed = start + (waves > 1 ? cost.second_tile : 0);
  if (tokens > rows_limit::weight_stream)
    return fixed + soft_maximum(compute, memory) * (config_.swapped && waves > 1 ? costs_->swap_in_waves : 1);
  // Few rows leave the tensor cores time to catch up with a stream of weights.
  // How many groups get a row is unknown, and so is how full the last of several waves will be.
  const double filled = has_groups && sizes.batch > few_groups ? tiles / (tiles + clusters_ / 2.0) : load;
  const double idle = 1 - filled / (sizes.rows <= device::slab_rows ? config_.cluster_rows : 1);
  const double stream = memory * (1 + (waves > 1 ? cost.idle_in_last_wave : cost.idle_in_only_wave) * idle);
  return fixed + (std::max(compute, stream) + cost.unhidden_compute * compute) *
                     (config_.swapped ? costs_->swap_of_few_rows : 1);
}

}  // namespace gemmsmith::cuda::hopper
