#include "cuda/plan/map_step.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

namespace gemmsmith::cuda {
namespace {

/// Enough to keep some 64 bytes of each thread's on their way, where the rows are many and the code is short.
int rows_in_flight(const problem::Product& product) {
  constexpr std::int64_t many_positions = 1 << 21, long_code = 100;
  const epilogue::Program& program = product.epilogue;
  std::int64_t lanes = product.row_sum ? product.row_sum->indices.columns : 0;
  for (const problem::Matrix& input : product.inputs)
    lanes += is_plain(input) && input.row_stride != 0 && input.column_stride != 0 ? input.columns / product.width : 0;
  const bool is_large = product.rows >= 64 && product.rows * product.width >= many_positions;
  if (!is_large || program.folds_inputs() || std::ssize(program.code) > long_code || product.inputs.size() > 4)
    return 1;
  return lanes == 1 ? 4 : lanes == 2 ? 2 : 1;
}

/// A warp takes a piece of one row. Where rows are short or some tensor is column-major it takes pieces of 16 rows,
/// which fills whole sectors in either major.
MapKernel choose_tile(const problem::Product& product, const std::vector<KernelTensor>& tensors) {
  const bool crosswise = std::ranges::any_of(tensors, &problem::Matrix::is_column_major, &KernelTensor::matrix);
  const auto across_rows = [](const epilogue::Store& store) { return store.across_rows; };
  const int rows_per_thread =
      std::ranges::any_of(product.epilogue.stores, across_rows) ? device::piece_rows : rows_in_flight(product);
  // Folding is a chain of loads for each element, so it wants all the threads that it can get.
  const auto is_bytes = [](const KernelTensor& tensor) { return size_of(tensor.matrix.dtype) == 1; };
  const int run = product.epilogue.folds_inputs() ? 1 : std::ranges::all_of(tensors, is_bytes) ? 16 : 8;
  const int threads_per_row = crosswise || product.width <= 8 * std::int64_t{run} ? 2 : 32;
  const int terms_in_flight = product.row_sum && product.row_sum->indices.columns > 1 ? 4 : 1;
  return {run,
          rows_per_thread,
          MapKernel::threads / threads_per_row * rows_per_thread,
          threads_per_row * run,
          rows_in_flight(product),
          terms_in_flight};
}

/// Rows are taken in order, unless a row sum reads its source several times over. Then it takes a band of columns at
/// a time, whose part of the source stays in the L2 cache.
Bands choose_bands(const problem::Product& product, const MapKernel& kernel) {
  constexpr std::int64_t cached_bytes = 9'000'000;
  if (!product.row_sum) return {};
  const auto& [source, indices, weights] = *product.row_sum;
  const std::int64_t band_bytes = source.rows * kernel.tile_width * size_of(source.dtype);
  if (indices.rows * indices.columns < 2 * source.rows || band_bytes == 0 || band_bytes > 2 * cached_bytes) return {};
  return {static_cast<int>(std::max<std::int64_t>(cached_bytes / band_bytes, 1)), true};
}

}  // namespace

Step map_step(problem::Product product, const Target& target) {
  product.b.clear();
  // On a GPU a group's terms end where its last piece does.
  if (product.is_ragged(problem::Groups::Axis::pieces)) product.inputs.front().terms_end = 0;
  std::vector<KernelTensor> tensors = port_tensors(product);
  if (product.row_sum) tensors.insert(tensors.begin(), {product.row_sum->source});
  for (KernelTensor& tensor : tensors) {
    if (tensor.access == Access::direct && is_plain(tensor.matrix) && has_aligned_rows(tensor.matrix))
      tensor.access = Access::vector;
  }
  const MapKernel kernel = choose_tile(product, tensors);
  for (KernelTensor& input : std::span(tensors).subspan(product.row_sum ? 1 : 0, product.inputs.size())) {
    const problem::Blocks& blocks = input.matrix.blocks;
    const bool is_level =
        input.matrix.column_stride == 0 || (blocks.columns % kernel.run == 0 && blocks.first_column % kernel.run == 0);
    if (input.access == Access::direct && input.lanes == 1 && is_level) input.access = Access::per_run;
  }
  if (product.row_sum && product.row_sum->weights) tensors.insert(tensors.begin() + 1, {*product.row_sum->weights});
  const int padding = kernel.rows_per_thread > 1 ? kernel.rows_per_thread : 0;
  const device::Geometry geometry =
      make_geometry(product, kernel.tile_rows, kernel.tile_width, choose_bands(product, kernel), padding);
  // Enough blocks to fill the GPU. Under `max_sms` it takes one block per SM to be sure of using no more SMs.
  const int blocks = target.limited ? target.sms : 8 * target.sms;
  return {.config = fmt::format("map-{}x{}", kernel.tile_rows, kernel.tile_width),
          .kernel = kernel,
          .product = std::move(product),
          .tensors = std::move(tensors),
          .shape = {.threads = MapKernel::threads},
          .geometry = geometry,
          .clusters = blocks};
}

}  // namespace gemmsmith::cuda
