// Lays a weight out as products read it fastest.

#include <tuple>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/formats.hpp"
#include "cuda/device/common/nibbles.hpp"
#include "cuda/device/common/parameters.hpp"
#include "gemmsmith/quantize.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"
#include "problem/fragment_order.hpp"
#include "problem/row_major.hpp"
#include "problem/scales.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace {

using problem::Matrix;
using problem::row_major;
using problem::Slot;

/// Contiguous along `axis`, which is -1 or -2, in lines that start at multiples of `alignment` bytes.
PackedTensor along(int axis, const Dims& shape, DType dtype, int alignment) {
  if (shape.size() < 2) return row_major(shape, dtype);
  const auto turned = [&](const TensorView& tensor) { return axis == -2 ? tensor.transposed() : tensor; };
  Dims lines = turned({nullptr, dtype, shape}).shape;
  lines[-1] = round_up(lines[-1], alignment / size_of(dtype));
  const PackedTensor padded = row_major(lines, dtype);
  return {dtype, shape, turned(padded.at(nullptr, {})).strides, padded.bytes};
}

PackedTensor values_layout(const TensorView& values, int axis = -2) {
  problem::check_tensor("pack", "'b'", values, values.device, "'b'");
  if (values.shape.empty()) fail("pack: 'b' has no axes, but a weight is (..., K, N). Reshape it.");
  return along(axis, values.shape, values.dtype, 128);
}

/// Whether kernels apply its scales as they decode its values, and so read them in any type.
bool is_in_groups(const Quantized& b) {
  if (has_groups(b.format())) return true;
  if (!b.block || b.block->columns != 1 || b.block->rows <= 1) return false;
  return b.zero_point || b.block->rows % device::stage_depth != 0;
}

/// Both tensors as matrices, and their batch.
std::tuple<Matrix, Matrix, Dims> matrices_of(const TensorView& source, const TensorView& target) {
  Dims batch;
  for (int axis = 0; axis < source.shape.size() - 2; ++axis) batch.push_back(source.shape[axis]);
  return {problem::scales_matrix(source, Slot::a, source.shape, {}, batch),
          problem::scales_matrix(target, Slot::b, target.shape, {}, batch), batch};
}

problem::Product reorder_between(const TensorView& source, const TensorView& target, const ops::Reordering& change) {
  auto [from, to, batch] = matrices_of(source, target);
  if (change.axis == -2) from = from.transposed(), to = to.transposed();
  if (packing_of(source.dtype) == 1 || target.dtype != source.dtype || 2 * from.columns % device::fragment_run != 0) {
    fail("pack: 'b' is {} {}, but only 4-bit values in runs of {} have a fragment order. Leave it out.",
         to_string(source.dtype), to_string(source.shape), device::fragment_run);
  }
  from.dtype = to.dtype = DType::int8;
  return problem::reordering_product(batch, from, to, change.to_fragments);
}

/// Within one type it moves integers, since a conversion would not keep the bits of every NaN and infinity.
problem::Product copy_between(const TensorView& source, const TensorView& target) {
  auto [from, to, batch] = matrices_of(source, target);
  if (to.is_column_major() || to.columns == 1) from = from.transposed(), to = to.transposed();
  if (source.dtype != target.dtype) return problem::copy_product(batch, from, to);

  const DType unit = size_of(source.dtype) < 4 ? DType::int8 : DType::int32;
  const int units = size_of(source.dtype) / size_of(unit);
  // An element's units lie along its line if that has no gaps, and else along a further batch axis.
  const bool in_line = from.column_stride == 1 && to.column_stride == 1 && to.columns * units <= INT32_MAX;
  for (Matrix* matrix : {&from, &to}) {
    matrix->dtype = unit;
    matrix->blocks = {};
    matrix->row_stride *= units;
    (in_line ? matrix->columns : matrix->column_stride) *= units;
    for (int axis = 0; axis < batch.size(); ++axis) matrix->batch_strides[axis] *= units;
    matrix->batch_strides.push_back(1);
  }
  batch.push_back(in_line ? 1 : units);
  return problem::copy_product(batch, from, to);
}

}  // namespace

ops::Job ops::packing(const TensorView& source, const TensorView& target, std::optional<Reordering> reordering) {
  const CallChecks::Argument tensors[] = {{"'b'", &source}, {"'out'", &target}};
  const CallChecks checks("pack", tensors, 1);
  checks.require_shape(target, source.shape, "the shape of 'b'");
  checks.require_type(target, {source.dtype, DType::float32, DType::int32, DType::int8});
  Job job;
  job.use(&source).use(&target, true);
  if (element_count(source.shape) == 0) return job;
  problem::Entry entry("pack");
  entry.add("b", source).add("out", target);
  if (!reordering) return job.being({copy_between(source, target)}, entry);
  entry.add("axis", reordering->axis).add("fragment_order", reordering->to_fragments ? 1 : 0);
  return job.being({reorder_between(source, target, *reordering)}, entry);
}

PackedLayout packed_layout(const TensorView& b) { return {values_layout(b)}; }

PackedLayout packed_layout(const Quantized& b) {
  problem::check_quantized("pack", "'b'", b, b.values.device, "'b'");
  const bool is_packed = packing_of(b.values.dtype) > 1, in_groups = is_in_groups(b);
  const int axis = has_groups(b.format()) ? problem::group_axis(b) : -2;
  const auto across = [&](const TensorView& tensor, DType dtype) {
    return in_groups ? along(-3 - axis, tensor.shape, dtype, 16) : row_major(tensor.shape, dtype);
  };
  const bool keeps_type = in_groups && b.scales.dtype != DType::float64;
  PackedLayout layout{.values = values_layout(b.values, is_packed ? axis : -2),
                      .scales = across(b.scales, keeps_type ? b.scales.dtype : DType::float32),
                      .fragment_order = problem::has_fragments(b)};
  if (b.zero_point) layout.zero_point = across(*b.zero_point, is_packed ? DType::int8 : b.zero_point->dtype);
  if (b.global_scale) layout.global_scale = row_major(b.global_scale->shape, DType::float32);
  return layout;
}

}  // namespace gemmsmith
