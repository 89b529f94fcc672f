#include "cuda/plan/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "cuda/plan/operand_formats.hpp"

namespace gemmsmith::cuda {
namespace {

// Microseconds and factors on an H100 SXM, set from sweeps of the features that they name.
constexpr double reference_sms = 132;
constexpr double promoted_step_latency = 0.16;
constexpr double scaled_step_latency = 0.17;
constexpr double sparse_step_latency = 0.2;
constexpr double gather_per_line = 7e-4;
constexpr double ragged_in_three_stages = 1.05;  // Its lower tiles take less time than a load does.
constexpr double one_promotion_per_step = 1.15;  // A step's own costs are then not shared between two.
constexpr double one_sparse_slab = 1.05;         // Likewise.
constexpr double expand_per_column = 3e-3;
constexpr double split_launch = 3;
/// See `Costs`.
struct StreamCost {
  double idle_in_only_wave;
  double idle_in_last_wave;
  double unhidden_compute;
  double second_tile;
};
constexpr StreamCost grouped_stream{0.4, 0.15, 0.01, 0.3};
constexpr int few_groups = 8;
constexpr double copied_bytes_per_microsecond = 2.3e6;
constexpr double launch = 1.5;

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
  const double alignment = pitch % 128 == 0 ? 1 : pitch % 32 == 0 ? 1.32 : 2.35;
  return alignment * (box.line_bytes == 128 ? 1 : box.line_bytes == 64 ? 1.6 : 3.45);
}

}  // namespace

double copy_microseconds(std::size_t steps, std::int64_t bytes) {
  return 2 * launch * static_cast<double>(steps) + static_cast<double>(bytes) / copied_bytes_per_microsecond;
}

Split fastest_split(const Sizes& sizes, int operand_bytes, double room,
                    const std::function<double(const Sizes&)>& one_launch) {
  // As many parts as fill one wave, or a few, if each keeps a few steps.
  const double most =
      std::clamp(static_cast<double>(sizes.depth * operand_bytes) / (4 * device::line_bytes), 2.0, 256.0);
  Split best{2, std::numeric_limits<double>::infinity()};
  for (const double waves : {0.25, 0.5, 1.0, 2.0, 3.0}) {
    const auto parts = static_cast<int>(std::clamp(waves * room, 2.0, most));
    const auto sums = static_cast<double>(sizes.batch * parts * sizes.rows * sizes.columns);
    const double time = one_launch({sizes.batch * parts, sizes.rows, sizes.columns, ceil_div(sizes.depth, parts)}) +
                        split_launch + 0.02 * parts + 4 * sums / memory_bytes_per_microsecond;
    if (time < best.microseconds) best = {parts, time};
  }
  return best;
}

double bytes_per_element(const problem::Product& product, bool of_a) {
  const double bytes = bits_of((of_a ? product.a : product.b.front()).dtype) / 8.0;
  const bool is_sparse = of_a ? product.a_positions.has_value() : !product.b_positions.empty();
  return is_sparse ? bytes / 2 + 1.0 * device::record_bytes / device::record_depth : bytes;
}

CostModel::CostModel(const Fitted& fitted, const problem::Product& product, const Target& target, const Costs& costs)
    : costs_(&costs),
      config_(fitted.kernel.config),
      summation_(fitted.kernel.summation),
      ragged_(ragged_axis(product)),
      operand_bytes_(size_of(product.a.dtype)),
      a_bytes_(bytes_per_element(product, true)),
      weight_bytes_(bytes_per_element(product, false)),
      expands_(expands(product)),
      density_(product.is_sparse() ? 0.5 : 1),
      splits_(fitted.kernel.splits),
      narrower_(fitted.kernel.narrower),
      clusters_(target.clusters_of(config_.cluster_size())),
      gather_(gathers(product) ? gather_per_line : 0),
      stalls_(ragged_ == device::Ragged::rows && fitted.kernel.stages <= 3 ? ragged_in_three_stages : 1),
      latency_(product.is_sparse()                          ? sparse_step_latency
               : product.a_scales || summation_.granule > 0 ? scaled_step_latency
               : summation_.promotes                        ? promoted_step_latency
                                                            : costs_->step_latency),
      per_row_of_a_(request_factor(fitted.tensors[0]) * density_),
      b_lines_(config_.tile_columns * request_factor(fitted.tensors[1])),
      instructions_(fitted.epilogue_instructions) {
  const std::size_t outputs = splits_ ? product.epilogue.acc_lanes : product.outputs.size();
  for (std::size_t i = fitted.tensors.size() - outputs - (splits_ ? 0 : product.inputs.size());
       i < fitted.tensors.size(); ++i) {
    const KernelTensor& port = fitted.tensors[i];
    if (port.access != Access::direct && !port.box) continue;
    const bool is_output = i >= fitted.tensors.size() - outputs;
    const double bytes = 1.0 * size_of(port.matrix.dtype) * port.lanes / product.epilogue.acc_lanes;
    (is_output ? output_bytes_ : input_bytes_) += bytes;
    if (port.box && port.box->line_bytes <= 32) short_line_bytes_ += bytes;
  }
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
  for (const int columns : narrower_) {
    CostModel narrower = *this;
    narrower.config_.tile_columns = narrower.summation_.wgmma_columns = columns;
    narrower.b_lines_ *= 1.0 * columns / config_.tile_columns;
    narrower.instructions_ *= 1.0 * columns / config_.tile_columns;
    if (const double time = narrower.one_launch(sizes); time < best.microseconds) best = {columns, time};
  }
  return best;
}

Split CostModel::best_split(const Sizes& sizes) const {
  if (!splits_) return {1, best_width(sizes).microseconds};
  const double tiles =
      static_cast<double>(sizes.batch * ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns)) *
      lines_of(sizes.rows).count;
  return fastest_split(sizes, operand_bytes_, clusters_ / tiles, [&](const Sizes& part) { return one_launch(part); });
}

double CostModel::one_launch(const Sizes& sizes) const {
  const auto [down, height] = lines_of(sizes.rows);
  const auto across = static_cast<double>(ceil_div(sizes.columns, config_.tile_columns * config_.cluster_columns));
  const double tiles = static_cast<double>(sizes.batch) * down * across;
  // Groups of a few rows have one tile each, and those take the same time.
  const bool tiles_differ = ragged_ == device::Ragged::depth || (ragged_ == device::Ragged::rows && sizes.rows > 32);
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
  const double start = launch + (config_.cluster_size() > 1 ? costs_->cluster_launch : 0) +
                       costs_->fill_per_line * (config_.tile_rows + config_.tile_columns);
  const double compute = all_tiles(multiply, waves, load, height, live_area);
  if (config_.swapped && sizes.columns <= 128)
    return costs_->swap_of_few_rows * (start + soft_maximum(compute, memory));
  if (sizes.rows > 128)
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

}  // namespace gemmsmith::cuda
