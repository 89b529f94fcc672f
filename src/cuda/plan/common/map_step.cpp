#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {
namespace {

using device::map_threads;

/// Enough rows for each thread to have some 64 bytes of loads in flight, where the rows are many and the code is short.
int rows_in_flight(const problem::Product& product) {
  constexpr std::int64_t many_positions = 1 << 21, long_code = 100;
  const epilogue::Program& program = product.epilogue;
  std::int64_t lanes = product.row_sum ? product.row_sum->indices.columns : 0;
  for (const problem::Matrix& input : product.inputs)
    lanes += is_plain(input) && input.row_stride != 0 && input.column_stride != 0 ? input.columns / product.width : 0;
  const bool is_large =
      product.rows >= 64 && element_count(product.batch) * product.rows * product.width >= many_positions;
  if (!is_large || program.folds_inputs() || std::ssize(program.code) > long_code || product.inputs.size() > 4)
    return 1;
  return lanes == 1 ? 4 : lanes == 2 ? 2 : 1;
}

/// A warp takes columns of one row, or several whole rows as long as a head. Where rows are shorter yet or some tensor
/// is column-major it takes a few of 16 rows, which fills whole sectors in either major.
Runs choose_runs(const problem::Product& product, const std::vector<KernelTensor>& tensors) {
  // The tile's width sets the order of a sum along a row. So if that is to be batch invariant the width must not follow
  // the tensors' majors, which are unknown where there is one row.
  const bool keeps_order =
      product.batch_invariant && std::ranges::any_of(product.epilogue.stores, &epilogue::Store::across_columns);
  const bool crosswise =
      !keeps_order && std::ranges::any_of(tensors, &problem::Matrix::is_column_major, &KernelTensor::matrix);
  const int rows = rows_in_flight(product);
  const int rows_per_thread = reduces_rows(product) ? device::piece_rows : rows;
  // Folding is a chain of loads for each element, so it wants all the threads that it can get.
  const auto is_bytes = [](const KernelTensor& tensor) { return size_of(tensor.matrix.dtype) == 1; };
  const int run = product.epilogue.folds_inputs() ? 1 : std::ranges::all_of(tensors, is_bytes) ? 16 : 8;
  const std::int64_t runs = ceil_div(product.width, run);
  const int threads_per_row = crosswise || runs <= (run > 1 ? 2 : 8) ? 2
                              : run == 1 || runs > 16                ? 32
                                                      : static_cast<int>(std::bit_ceil<std::uint64_t>(runs));
  return {run, rows_per_thread, map_threads / threads_per_row * rows_per_thread, threads_per_row * run, rows};
}

/// Rows are taken in order, unless a row sum reads its source several times over. Then it takes a band of columns at
/// a time, whose part of the source stays in the L2 cache.
Bands choose_bands(const problem::Product& product, const Runs& runs) {
  constexpr std::int64_t cached_bytes = 9'000'000;
  if (!product.row_sum) return {};
  const auto& [source, indices, weights] = *product.row_sum;
  const std::int64_t band_bytes = source.rows * runs.tile_width * size_of(source.dtype);
  if (indices.rows * indices.columns < 2 * source.rows || band_bytes == 0 || band_bytes > 2 * cached_bytes) return {};
  return {static_cast<int>(std::max<std::int64_t>(cached_bytes / band_bytes, 1)), true};
}

/// Whether some port moves packets, and none single elements.
bool moves_whole_runs(const KernelTensors& tensors) {
  const auto has = [&](Access access) { return tensors.count_ports(access) > 0; };
  return has(Access::vector) && !has(Access::direct) && !has(Access::adjacent);
}

}  // namespace

Step map_step(problem::Product product, const Target& target) {
  product.a.gathered = false;
  product.b.clear();
  product.picks.reset();
  if (product.is_ragged(problem::Groups::Axis::depth)) product.groups.reset();
  // On a GPU a group's terms end where its last piece does.
  if (product.is_ragged(problem::Groups::Axis::pieces)) product.inputs.front().terms_end = 0;
  KernelTensors tensors = port_tensors(product);
  const std::optional<problem::RowSum>& sum = product.row_sum;
  if (sum) {
    const bool is_aligned =
        has_aligned_rows(sum->source) && sum->source.term_stride * size_of(sum->source.dtype) % 16 == 0;
    tensors.sources.push_back({sum->source, is_aligned ? Access::vector : Access::direct});
  }
  // A row sum's weights have no say in the layout.
  Runs runs = choose_runs(product, tensors.all());
  if (sum && sum->weights) tensors.sources.push_back({*sum->weights});
  access_by_runs(tensors, runs.run);
  runs.are_whole = product.width % runs.run == 0 && moves_whole_runs(tensors);

  const std::string tile = fmt::format("{}x{}", runs.tile_rows, runs.tile_width);
  // With one block to an SM, too few warps would hide each other's waits.
  Skeleton skeleton{.name = "map",
                    .variant = "_" + tile,
                    .blocks_per_sm = runs.are_whole && runs.rows_per_thread > runs.rows_in_flight ? 2 : 1};
  skeleton.define_runs(runs);
  // Terms come in even rounds.
  constexpr std::int64_t most_terms = 5;
  const std::int64_t terms = sum ? std::max<std::int64_t>(sum->indices.columns, 1) : 1;
  skeleton.define("terms_in_flight", ceil_div(terms, ceil_div(terms, most_terms)));
  skeleton.define_axes(product);
  const std::int64_t padding = runs.rows_per_thread > 1 && product.groups ? runs.rows_per_thread * product.batch[0] : 0;
  const device::Geometry geometry =
      make_geometry(product, runs.tile_rows, runs.tile_width, choose_bands(product, runs), padding);
  // Enough blocks to fill the GPU. Under `max_sms` it takes one block per SM to be sure of using no more SMs.
  // Rows that are summed lie anywhere, and blocks that start in order keep the pieces of each close in time.
  const bool is_persistent = target.limited || terms == 1;
  const int blocks = target.limited ? target.sms : is_persistent ? 8 * target.sms : INT32_MAX;
  return {.config = "map-" + tile,
          .kernel = std::move(skeleton),
          .product = std::move(product),
          .tensors = std::move(tensors),
          .shape = {.threads = map_threads, .persistent = is_persistent},
          .geometry = geometry,
          .tile_width = runs.tile_width,
          .clusters = blocks};
}

}  // namespace gemmsmith::cuda
