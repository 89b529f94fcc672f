#pragma once

// Other views of a tensor's memory. A negative axis counts from the end.

#include <cstdint>
#include <optional>
#include <vector>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

/// The axes that `order` names, of which -1 is a new one of size 1.
TensorView permuted(const TensorView& tensor, const std::vector<int>& order);
/// `axis` is the new axis's place in the result.
TensorView with_axis(const TensorView& tensor, int axis);
TensorView without_axis(const TensorView& tensor, int axis);
/// With leading axes of size 1, if it has fewer than `rank`.
TensorView with_rank(TensorView tensor, int rank);
TensorView sliced(TensorView tensor, int axis, std::int64_t start, std::int64_t count);
/// Broadcast to `shape`.
TensorView expanded(const TensorView& tensor, const Dims& shape);
/// The same elements in row-major order, if the strides allow a view of that shape.
std::optional<TensorView> reshaped(const TensorView& tensor, const Dims& shape);
/// The shape that two broadcast to.
Dims broadcast(const Dims& first, const Dims& second);
/// The shape of a tensor of (…, columns) as a matrix.
Dims as_rows(const Dims& shape);

bool is_contiguous(const TensorView& tensor);
bool is_column_major(const TensorView& tensor);
/// Whether a tensor of this type can have a gradient.
bool is_differentiable(DType dtype);

}  // namespace gemmsmith
