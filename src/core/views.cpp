#include "core/views.hpp"

#include <numeric>

#include "core/arithmetic.hpp"

namespace gemmsmith {
namespace {

std::vector<int> all_axes(const TensorView& tensor) {
  std::vector<int> axes(tensor.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

}  // namespace

TensorView permuted(const TensorView& tensor, const std::vector<int>& order) {
  TensorView result(tensor.data, tensor.dtype, {}, tensor.device);
  for (const int axis : order) {
    result.shape.push_back(axis < 0 ? 1 : tensor.shape[axis]);
    result.strides.push_back(axis < 0 ? 0 : tensor.strides[axis]);
  }
  return result;
}

TensorView with_axis(const TensorView& tensor, int axis) {
  std::vector<int> order = all_axes(tensor);
  order.insert(axis < 0 ? order.end() + (axis + 1) : order.begin() + axis, -1);
  return permuted(tensor, order);
}

TensorView without_axis(const TensorView& tensor, int axis) {
  std::vector<int> order = all_axes(tensor);
  order.erase((axis < 0 ? order.end() : order.begin()) + axis);
  return permuted(tensor, order);
}

TensorView with_rank(TensorView tensor, int rank) {
  while (tensor.shape.size() < rank) tensor = with_axis(tensor, 0);
  return tensor;
}

TensorView sliced(TensorView tensor, int axis, std::int64_t start, std::int64_t count) {
  tensor.data = static_cast<std::byte*>(tensor.data) + start * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

TensorView expanded(const TensorView& tensor, const Dims& shape) {
  TensorView result = with_rank(tensor, shape.size());
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (result.shape[axis] != shape[axis]) result.strides[axis] = 0;
  }
  result.shape = shape;
  return result;
}

std::optional<TensorView> reshaped(const TensorView& tensor, const Dims& shape) {
  if (shape == tensor.shape) return tensor;
  TensorView result(tensor.data, tensor.dtype, shape, tensor.device);
  if (element_count(shape) == 0) return result;
  // From the last axis on, the new axes use up runs of elements that one stride walks.
  std::int64_t left = 1, stride = 1;
  int next = tensor.shape.size() - 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    for (; left % shape[axis] != 0; --next) {
      if (tensor.shape[next] == 1) continue;
      if (left == 1) stride = tensor.strides[next];
      if (tensor.strides[next] != stride * left) return std::nullopt;
      left *= tensor.shape[next];
    }
    result.strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return result;
}

Dims broadcast(const Dims& first, const Dims& second) {
  if (first.size() < second.size()) return broadcast(second, first);
  Dims shape = first;
  for (int axis = -second.size(); axis < 0; ++axis) {
    if (shape[axis] == 1) shape[axis] = second[axis];
  }
  return shape;
}

Dims as_rows(const Dims& shape) { return {element_count(Dims(std::span(shape.begin(), shape.end() - 1))), shape[-1]}; }

bool is_contiguous(const TensorView& tensor) {
  const std::optional<TensorView> line = reshaped(tensor, {element_count(tensor.shape)});
  return line && (line->shape[0] <= 1 || line->strides[0] == 1);
}

bool is_column_major(const TensorView& tensor) {
  return tensor.shape.size() > 1 && tensor.strides[-2] == 1 && tensor.strides[-1] > 1;
}

bool is_differentiable(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float64;
}

}  // namespace gemmsmith
