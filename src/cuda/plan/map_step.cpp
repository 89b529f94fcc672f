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
  const int width = crosswise || product.width <= 64 ? 16 : 256;
  return {.tile_rows = MapKernel::threads * MapKernel::run / width, .tile_width = width};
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

Step copy_step(const problem::Matrix& from, const problem::Matrix& to, const Dims& batch, const Target& target) {
  problem::Product copy;
  copy.batch = batch;
  copy.rows = to.rows;
  copy.width = to.columns;
  copy.a = from;  // No kernel reads it, but it must have the batch's axes.
  copy.inputs = {from};
  copy.outputs = {to};
  copy.epilogue.inputs = {{.dtype = from.dtype}};
  copy.epilogue.code = {{.kind = epilogue::Instruction::Kind::input}};
  copy.epilogue.stores = {{{.dtype = to.dtype}, {0}}};
  return map_step(problem::with_merged_batch(std::move(copy)), target);
}

}  // namespace gemmsmith::cuda
