#include "cuda/quantize_plan.hpp"

#include <array>
#include <bit>

#include "core/fail.hpp"

namespace gemmsmith::cuda {
namespace {

using device::QuantizePhase;
using device::u32;
using Parameters = device::QuantizeParameters;
using problem::BlockGrid;
using problem::Matrix;

constexpr int run = device::quantize_run;
/// A thread has this many runs on their way at once. A team of 512 threads holds the most.
constexpr int thread_runs = 8;
constexpr int most_runs = 512 * thread_runs;
constexpr int usual_runs = 256 * thread_runs;

std::int64_t power_above(std::int64_t size) { return std::bit_ceil<std::uint64_t>(size); }

int per_byte(const Matrix& values) { return values.is_packed() ? 2 : 1; }

QuantizeTeam choose_team(const BlockGrid& grid) {
  QuantizeTeam team{.joins_rows = grid.rows.size > 1 || grid.rows.extent == 0};
  team.joins_columns = grid.columns.size > 1 || !team.joins_rows;
  team.stores_down = grid.values.is_packed()
                         ? grid.values.blocks.rows > 1
                         : grid.values.is_column_major() && (!team.joins_rows || grid.rows.size >= run);
  // A tile, in rows and runs. Along an axis that it does not join, it must at least fill sectors of memory.
  std::int64_t height = team.joins_rows ? power_above(grid.rows.size) : team.stores_down ? 4 * run : 1;
  if (team.stores_down) height = std::max<std::int64_t>(height, run);
  std::int64_t width = team.joins_columns ? power_above(ceil_div(grid.columns.size, run)) : 4;
  const bool fits = height * width <= most_runs;
  if (!team.joins_columns) width = fits ? std::min<std::int64_t>(most_runs / height, 16) : 16;
  if (!team.joins_rows && team.stores_down && (!fits || 2 * height * width <= usual_runs)) height *= 2;
  if (!fits) {
    width = std::min(width, usual_runs / std::min<std::int64_t>(height, 128));
    height = std::min(height, usual_runs / width);
  }

  team.rows = static_cast<int>(std::min<std::int64_t>(height, thread_runs));
  team.down = static_cast<int>(height / team.rows);
  // Eight threads side by side read a whole cache line.
  if (team.joins_columns) team.runs = static_cast<int>(std::clamp<std::int64_t>(width / 8, 1, thread_runs / team.rows));
  team.across = static_cast<int>(width / team.runs);
  if (!team.joins_rows) team.rows = thread_runs / team.runs;
  return team;
}

Parameters::Axis describe_axis(const BlockGrid::Axis& axis, bool is_joined, int tile, bool is_ragged) {
  const std::int64_t cell = is_joined ? axis.size : tile;
  return {static_cast<u32>(axis.extent), static_cast<u32>(cell),
          static_cast<u32>(is_joined ? axis.count : ceil_div(axis.extent, cell)),
          static_cast<u32>(ceil_div(cell, tile)), is_ragged};
}

/// Whether every run along the rows of `matrix`, whose cells are those of `axis`, starts at a multiple of `bytes`.
bool lies_in_vectors(const Matrix& matrix, const Parameters::Axis& axis, int bytes) {
  const auto is_aligned = [&](std::int64_t stride) { return stride * size_of(matrix.dtype) % bytes == 0; };
  return matrix.column_stride == 1 && matrix.slot_aligned && matrix.offset % bytes == 0 &&
         (axis.cells == 1 || is_aligned(axis.cell_size)) && is_aligned(matrix.row_stride) &&
         std::ranges::all_of(matrix.batch_strides, is_aligned);
}

u32 counted(const Parameters::Batch& batch, std::int64_t per_matrix) {
  std::int64_t count = per_matrix;
  for (int axis = 0; axis < batch.axes && count <= INT32_MAX; ++axis) count *= batch.sizes[axis];
  if (count > INT32_MAX) fail("there are 2^31 or more blocks to quantize, but there must be fewer. Split the call.");
  return static_cast<u32>(count);
}

}  // namespace

QuantizePlan::QuantizePlan(const problem::Quantization& quantization, const Target& target)
    : grid_(quantization),
      global_scale_(quantization.global_scale),
      groups_(quantization.groups),
      team_(choose_team(grid_)) {
  parameters_.rows = describe_axis(grid_.rows, team_.joins_rows, team_.height(), groups_ && !grid_.is_transposed);
  parameters_.columns =
      describe_axis(grid_.columns, team_.joins_columns, team_.width(), groups_ && grid_.is_transposed);
  parameters_.end_is_wide = groups_ && groups_->offsets.dtype == DType::int64;
  parameters_.power_of_two = quantization.rule.power_of_two;
  parameters_.floor = quantization.rule.floor;
  describe_tensors(quantization.batch);
  share_out(quantization, target);
}

std::array<const Matrix*, Parameters::roles> QuantizePlan::matrices_by_role() const {
  const auto or_scales = [&](const std::optional<Matrix>& matrix) { return matrix ? &*matrix : &grid_.scales; };
  return {&grid_.source, &grid_.values, &grid_.scales, or_scales(grid_.zero_points), or_scales(global_scale_)};
}

void QuantizePlan::describe_tensors(const Dims& batch) {
  const auto matrices = matrices_by_role();
  for (int role = 0; role < Parameters::roles; ++role) {
    const Matrix& matrix = *matrices[role];
    const int size = size_of(matrix.dtype);
    parameters_.tensors[role] = {nullptr, matrix.row_stride * size, matrix.column_stride * size, false,
                                 matrix.zero_unused_rows};
  }
  const int source_size = size_of(grid_.source.dtype);
  parameters_.tensors[Parameters::source].in_vectors =
      (source_size == 2 || source_size == 4) && lies_in_vectors(grid_.source, parameters_.columns, 16);
  const int run_bytes = run / per_byte(grid_.values);
  parameters_.tensors[Parameters::values].in_vectors =
      team_.stores_down ? lies_in_vectors(grid_.values.transposed(), parameters_.rows, run_bytes)
                        : lies_in_vectors(grid_.values, parameters_.columns, run_bytes);
  for (int axis = batch.size() - 1; axis >= 0; --axis) {
    if (batch[axis] == 1) continue;
    Parameters::Batch& axes = grid_.scales.batch_strides[axis] != 0 ? parameters_.outer : parameters_.inner;
    for (int role = 0; role < Parameters::roles; ++role) {
      axes.bytes[axes.axes][role] = matrices[role]->batch_strides[axis] * size_of(matrices[role]->dtype);
    }
    axes.sizes[axes.axes++] = static_cast<u32>(batch[axis]);
  }
}

void QuantizePlan::share_out(const problem::Quantization& quantization, const Target& target) {
  const Parameters::Axis &rows = parameters_.rows, &columns = parameters_.columns;
  const std::int64_t cells = parameters_.cells = counted(parameters_.outer, std::int64_t{rows.cells} * columns.cells);
  const std::int64_t tiles = parameters_.tiles = counted(parameters_.inner, std::int64_t{rows.tiles} * columns.tiles);
  const int members = team_.down * team_.across, teams = team_.threads() / members;
  const int peers = (team_.joins_rows ? team_.down : 1) * (team_.joins_columns ? team_.across : 1);
  // Enough teams for a few waves, and few enough that each soon reads what all the others have measured.
  const std::int64_t wanted = ceil_div(std::int64_t{8} * target.sms * teams, std::max<std::int64_t>(cells, 1));
  parameters_.shares = std::max<std::int64_t>(std::min({wanted, tiles, std::int64_t{32} * peers}), 1);
  const std::int64_t jobs = cells * parameters_.shares;
  // Under `max_sms` it takes one block per SM to be sure of using no more SMs.
  blocks_ = std::min<std::int64_t>(ceil_div(jobs, teams), target.limited ? target.sms : INT32_MAX);

  workspace_bytes_ = quantization.workspace_bytes;
  if (tiles == 1) {
    phases_ = {QuantizePhase::both};
    return;
  }
  phases_ = {QuantizePhase::measure, QuantizePhase::scale};
  const int scales = !team_.joins_rows ? team_.height() : !team_.joins_columns ? team_.width() : 1;
  partials_offset_ = round_up(workspace_bytes_, 256);
  workspace_bytes_ = partials_offset_ + jobs * scales * (grid_.zero_points ? 2 : 1) * size_of(DType::float32);
}

KernelSource QuantizePlan::source(QuantizePhase phase) const {
  const std::string_view phase_name = std::array{"both", "measure", "scale"}[static_cast<int>(phase)];
  const std::string_view source = to_string(grid_.source.dtype), values = to_string(grid_.values.dtype);
  Skeleton skeleton{"quantize"};
  skeleton.variant =
      fmt::format("_{}_to_{}{}_{}x{}{}", source, grid_.scales.is_mx_scales() ? "mx_" : "", values, team_.height(),
                  team_.width(), phase == QuantizePhase::both ? "" : fmt::format("_{}", phase_name));
  skeleton.members = fmt::format(
      R"(  using Source = {};
  using Values = {};
  using Scales = {};
  static constexpr int per_byte = {};
  static constexpr QuantizePhase phase = QuantizePhase::{};
  static constexpr bool has_zero_points = {}, has_global_scale = {}, ragged = {};
  static constexpr bool joins_rows = {}, joins_columns = {}, stores_down = {};
  static constexpr int threads = {}, down = {}, across = {}, rows = {}, runs = {};
)",
      source, values, to_string(grid_.scales.dtype), per_byte(grid_.values), phase_name, grid_.zero_points.has_value(),
      global_scale_.has_value(), groups_.has_value(), team_.joins_rows, team_.joins_columns, team_.stores_down,
      team_.threads(), team_.down, team_.across, team_.rows, team_.runs);
  // As many threads on an SM as have registers for their elements, so that some load while others compute.
  const int size = size_of(grid_.source.dtype);
  const int resident_threads = size == 8 ? 256 : size == 2 && phase != QuantizePhase::scale ? 768 : 512;
  skeleton.blocks_per_sm = std::max(resident_threads / team_.threads(), 1);
  return plain_source(skeleton, "QuantizeParameters", team_.threads());
}

Parameters QuantizePlan::parameters(const problem::Bindings& bindings) const {
  Parameters parameters = parameters_;
  const auto matrices = matrices_by_role();
  for (int role = 0; role < Parameters::roles; ++role) {
    parameters.tensors[role].data = reinterpret_cast<device::u8*>(matrices[role]->data(bindings));
  }
  parameters.partials = reinterpret_cast<float*>(bindings[problem::Slot::workspace].data + partials_offset_);
  if (groups_) {
    const Matrix& offsets = groups_->offsets;
    const std::int64_t last = (offsets.rows - 1) * offsets.row_stride * size_of(offsets.dtype);
    parameters.end = reinterpret_cast<const u32*>(offsets.data(bindings) + last);
  }
  return parameters;
}

}  // namespace gemmsmith::cuda
