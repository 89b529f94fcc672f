#include "cuda/plan/step.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace gemmsmith::cuda {

using Axis = problem::Groups::Axis;

device::Ragged ragged_axis(const problem::Product& product) {
  if (!product.groups) return device::Ragged::none;
  if (product.is_ragged(Axis::rows)) return device::Ragged::rows;
  return product.is_ragged(Axis::depth) ? device::Ragged::depth : device::Ragged::pieces;
}

std::int64_t step_count(const problem::Product& product) {
  const int depth = stage_depth_of(product);
  return ceil_div(product.a.columns, depth) + (product.rest ? ceil_div(product.rest->a.columns, depth) : 0);
}

bool reduces_rows(const problem::Product& product) {
  return std::ranges::any_of(product.epilogue.stores, &epilogue::Store::across_rows);
}

bool is_quantizing(const problem::Product& product) {
  return std::ranges::any_of(product.epilogue.stores,
                             [](const epilogue::Store& store) { return store.quantizing.has_value(); });
}

int batch_rank(const problem::Product& product) {
  if (product.groups) return 1;
  return product.batch.empty() ? 0 : device::batch_axes;
}

device::Geometry make_geometry(const problem::Product& product, int rows, int width, const Bands& bands,
                               std::int64_t padding) {
  const std::int64_t groups = product.groups ? product.batch[0] : 0;
  const bool has_ragged_rows = product.is_ragged(Axis::rows);
  const std::int64_t down = ceil_div(product.rows + (has_ragged_rows ? padding : 0), rows);
  const std::int64_t across = ceil_div(product.width, width);
  std::int64_t count = down * across;
  device::u32 sizes[device::batch_axes];
  for (int axis = 0; axis < device::batch_axes; ++axis) {
    sizes[axis] = axis < product.batch.size() && !has_ragged_rows ? product.batch[-1 - axis] : 1;
    count *= sizes[axis];
  }
  if (count > INT32_MAX) fail("the result takes {} tiles, but the limit is 2^31 - 1. Split the batch.", count);
  return {.rows = static_cast<device::u32>(product.rows),
          .width = static_cast<device::u32>(product.width),
          .depth = static_cast<device::u32>(product.row_sum ? product.row_sum->indices.columns : product.depth),
          .order = device::TileOrder::of(down, across, sizes, bands.thickness, bands.of_columns),
          .groups = static_cast<device::u32>(groups)};
}

void add_scale_tensors(const problem::Product& product, std::vector<KernelTensor>& tensors) {
  if (product.a_scales) tensors.push_back({*product.a_scales});
  for (const problem::Matrix& scales : product.b_scales) tensors.push_back({scales.transposed()});
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    if (product.epilogue.stores[i].quantizing) tensors.push_back({product.output_scales[i]});
  }
}

std::vector<KernelTensor> port_tensors(const problem::Product& product) {
  std::vector<KernelTensor> tensors;
  for (std::size_t i = 0; i < product.inputs.size(); ++i) {
    const epilogue::Port& port = product.epilogue.inputs[i];
    Access access = port.on_host ? Access::host_number : Access::direct;
    if (port.role == epilogue::Port::Role::row_counter) access = Access::counter;
    if (port.fold != epilogue::Fold::none) access = Access::folded;
    tensors.push_back({product.inputs[i], access, port.lanes});
    tensors.back().matrix.dtype = port.dtype;
  }
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    const epilogue::Port& port = product.epilogue.stores[i].port;
    tensors.push_back(
        {product.outputs[i], port.fold == epilogue::Fold::none ? Access::direct : Access::reduced, port.lanes});
    if (port.fold != epilogue::Fold::none) tensors.back().matrix.dtype = DType::float32;
  }
  return tensors;
}

bool is_plain(const problem::Matrix& matrix) { return !matrix.gathered && matrix.blocks == problem::Blocks(); }

bool has_aligned_rows(const problem::Matrix& matrix) {
  const auto is_aligned = [&](std::int64_t stride) {
    const std::int64_t bytes = stride * size_of(matrix.dtype);
    return bytes >= 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40;
  };
  return matrix.slot_aligned && matrix.offset % 16 == 0 && (matrix.column_stride == 1 || matrix.columns == 1) &&
         (matrix.rows == 1 || (matrix.row_stride != 0 && is_aligned(matrix.row_stride))) &&
         std::ranges::all_of(matrix.batch_strides, is_aligned);
}

}  // namespace gemmsmith::cuda
