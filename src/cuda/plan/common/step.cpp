#include "cuda/plan/common/step.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace gemmsmith::cuda {

LaunchShape Step::launch_shape() const {
  LaunchShape whole = shape;
  whole.shared_bytes = std::max(shape.shared_bytes, spaced_bytes);
  for (const Step& other : beside) whole.shared_bytes = std::max(whole.shared_bytes, other.shape.shared_bytes);
  return whole;
}

device::Geometry make_geometry(const problem::Product& product, int rows, int width, const Bands& bands,
                               std::optional<std::int64_t> padding) {
  const std::int64_t groups = product.groups ? product.batch[0] : product.picks ? product.picks->rows : 0;
  const bool has_ragged_rows = product.is_ragged(problem::Groups::Axis::rows);
  const std::int64_t added = has_ragged_rows ? padding.value_or(sizes_of(product).batch * (rows - 1)) : 0;
  const std::int64_t down = ceil_div(product.rows + added, rows);
  const std::int64_t across = ceil_div(product.width, width);
  std::int64_t count = down * across;
  device::u32 sizes[device::batch_axes];
  for (int axis = 0; axis < device::batch_axes; ++axis) {
    sizes[axis] = axis < product.batch.size() && !has_ragged_rows ? product.batch[-1 - axis] : 1;
    if (axis == 0 && product.picks) sizes[axis] = product.matrices();
    count *= sizes[axis];
  }
  if (count > INT32_MAX) fail("the result takes {} tiles, but the limit is 2^31 - 1. Split the batch.", count);
  return {.rows = static_cast<device::u32>(product.rows),
          .width = static_cast<device::u32>(product.width),
          .depth = static_cast<device::u32>(product.row_sum ? product.row_sum->indices.columns : product.depth),
          .order = device::TileOrder::of(down, across, sizes, bands.thickness, bands.of_columns),
          .groups = static_cast<device::u32>(groups)};
}

void count_steps(const problem::Product& product, device::Geometry& geometry) {
  geometry.segment_depths[0] = product.rest ? product.a.columns : product.depth;
  geometry.segment_depths[1] = product.rest ? product.rest->a.columns : 0;
  geometry.first_k_steps = ceil_div(geometry.segment_depths[0], stage_depth_of(product));
  geometry.k_steps = k_step_count(product);
  geometry.splits.whole_tiles = geometry.order.count;
}

}  // namespace gemmsmith::cuda
