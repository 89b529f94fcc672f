#include "cuda/plan/map_step.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

namespace gemmsmith::cuda {
namespace {

/// A warp takes a piece of one row. Where rows are short or some tensor is column-major it takes pieces of 16 rows,
/// which fills whole sectors in either major.
MapKernel choose_tile(const problem::Product& product, const std::vector<KernelTensor>& tensors) {
  const bool crosswise = std::ranges::any_of(tensors, [](const KernelTensor& tensor) {
    return tensor.matrix.row_stride != 0 && std::abs(tensor.matrix.row_stride) < std::abs(tensor.matrix.column_stride);
  });
  const auto across_rows = [](const epilogue::Store& store) { return store.across_rows; };
  const int rows_per_thread = std::ranges::any_of(product.epilogue.stores, across_rows) ? device::piece_rows : 1;
  // Folding is a chain of loads for each element, so it wants all the threads that it can get.
  const int run = product.epilogue.folds_inputs() ? 1 : 8;
  const int threads_per_row = crosswise || product.width <= 8 * std::int64_t{run} ? 2 : 32;
  return {run, rows_per_thread, MapKernel::threads / threads_per_row * rows_per_thread, threads_per_row * run};
}

}  // namespace

Step map_step(problem::Product product, const Target& target) {
  product.b.clear();
  std::vector<KernelTensor> tensors = port_tensors(product);
  for (KernelTensor& tensor : tensors) {
    if (tensor.access == Access::direct && has_aligned_rows(tensor.matrix)) tensor.access = Access::vector;
  }
  const MapKernel kernel = choose_tile(product, tensors);
  const device::Geometry geometry = make_geometry(product, kernel.tile_rows, kernel.tile_width, {});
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
