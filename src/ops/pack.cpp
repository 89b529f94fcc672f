// Lays a weight out as products read it fastest.

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "gemmsmith/quantize.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"
#include "problem/row_major.hpp"
#include "problem/scales.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace {

using problem::Matrix;
using problem::row_major;
using problem::Slot;

/// Contiguous along K, in lines that start at multiples of `alignment` bytes.
PackedTensor along_k(const TensorView& tensor, int alignment) {
  if (tensor.shape.size() < 2) return row_major(tensor.shape, tensor.dtype);
  Dims lines = tensor.transposed().shape;
  lines[-1] = round_up(lines[-1], alignment / size_of(tensor.dtype));
  const PackedTensor padded = row_major(lines, tensor.dtype);
  return {tensor.dtype, tensor.shape, padded.at(nullptr, {}).transposed().strides, padded.bytes};
}

PackedTensor values_layout(const TensorView& values) {
  problem::check_tensor("pack", "'b'", values, values.device, "'b'");
  if (values.shape.empty()) fail("pack: 'b' has no axes, but a weight is (..., K, N). Reshape it.");
  return along_k(values, 128);
}

/// Within one type it moves integers, since a conversion would not keep the bits of every NaN and infinity.
problem::Product copy_between(const TensorView& source, const TensorView& target) {
  Dims batch;
  for (int axis = 0; axis < source.shape.size() - 2; ++axis) batch.push_back(source.shape[axis]);
  const auto matrix_of = [&](const TensorView& tensor, int slot) {
    return problem::scales_matrix(tensor, slot, tensor.shape, {}, batch);
  };
  Matrix from = matrix_of(source, Slot::a), to = matrix_of(target, Slot::b);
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

ops::Job ops::packing(const TensorView& source, const TensorView& target) {
  const CallChecks::Argument tensors[] = {{"'b'", &source}, {"'out'", &target}};
  const CallChecks checks("pack", tensors, 1);
  checks.require_shape(target, source.shape, "the shape of 'b'");
  checks.require_type(target, {source.dtype, DType::float32, DType::int32});
  Job job;
  job.use(&source).use(&target, true);
  if (element_count(source.shape) == 0) return job;
  return job.being({copy_between(source, target)}, problem::Entry("pack").add("b", source).add("out", target));
}

PackedLayout packed_layout(const TensorView& b) { return {values_layout(b)}; }

PackedLayout packed_layout(const Quantized& b) {
  problem::check_quantized("pack", "'b'", b, b.values.device, "'b'");
  PackedLayout layout{values_layout(b.values),
                      b.group() != 0 ? along_k(b.scales, 16) : row_major(b.scales.shape, DType::float32)};
  if (b.zero_point) layout.zero_point = row_major(b.zero_point->shape, b.zero_point->dtype);
  return layout;
}

}  // namespace gemmsmith
