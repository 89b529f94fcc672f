#pragma once

// Turns tensors into narrow ones with scales and back, and lays weights out. On a GPU none of these calls synchronises.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "gemmsmith/export.hpp"
#include "gemmsmith/quantized.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

/// The type of a format's values.
GEMMSMITH_API DType dtype_of(Format format);

/// A tensor's shape and strides, which between them leave no gaps.
struct ScaleLayout {
  Dims shape;
  Dims strides;
};

/// The scales, and the zero points, to allocate for values of `shape`. Those of blocks within a row have their rows
/// adjacent, which a product reads fastest.
GEMMSMITH_API ScaleLayout scale_layout(const Dims& shape, const std::optional<Block>& block);

/// Where the scales of `quantize` come from.
enum class Scaling : std::uint8_t {
  /// Each takes the greatest magnitude among its elements to the format's greatest. With a zero point it takes their
  /// range, widened to include 0, to that of the integers. They are written in float32, and zero points in int32.
  fitted,
  /// The same, rounded up to a power of two.
  power_of_two,
  /// The scales and zero points of `out` are read, and only its values are written.
  given
};

/// Stores `x`, of any float type, in `out`, whose real values have its shape. All may have any strides. The scales
/// of an MX or 4-bit tensor cannot be given. MX ones are rounded up: to the byte 0 for zeros, and 255 with infinity or
/// NaN. A `global_scale` is found too. It is float32, and one in all or one for each matrix.
GEMMSMITH_API void quantize(const TensorView& x, const Quantized& out, Scaling scaling = Scaling::fitted,
                            Stream stream = nullptr);
/// The same with the caller's scratch memory, which may hold anything, in place of some from the stream's pool.
GEMMSMITH_API void quantize(const TensorView& x, const Quantized& out, Scaling scaling, std::span<std::byte> workspace,
                            Stream stream);
/// It is 0 unless blocks are very large. It reads no tensor, so `data` may be null, which counts as aligned.
GEMMSMITH_API std::size_t quantize_workspace_bytes(const TensorView& x, const Quantized& out,
                                                   Scaling scaling = Scaling::fitted);

/// Stores the real values of `x`, computed in fp32, in `out`, which is float32, bfloat16 or float16.
GEMMSMITH_API void dequantize(const Quantized& x, const TensorView& out, Stream stream = nullptr);

/// Where one tensor of a weight is read fastest. Its memory is `bytes` long and starts at a multiple of 128.
struct PackedTensor {
  DType dtype;
  Dims shape;
  Dims strides;
  std::size_t bytes;

  TensorView at(void* data, Device device) const { return {data, dtype, shape, strides, device}; }
};

struct PackedLayout {
  PackedTensor values;
  std::optional<PackedTensor> scales = {};
  std::optional<PackedTensor> zero_point = {};
  std::optional<PackedTensor> global_scale = {};
  /// The fastest `Quantized::fragment_order`. A weight that is packed without it keeps the plain order.
  bool fragment_order = false;
};

/// The fastest layout for a weight of (…, K, N), in the shapes that its tensors have. Values are contiguous along K, or
/// along their packed axis, in lines that start on 128 bytes. The scales and zero points of groups are contiguous along
/// the other axis, on 16 bytes, and int4's zero points are int8. Other scales become float32. It reads no tensor.
GEMMSMITH_API PackedLayout packed_layout(const TensorView& b);
GEMMSMITH_API PackedLayout packed_layout(const Quantized& b);

/// Copies a weight to `out`, which has the types and shapes of its `packed_layout`, and any strides. Every value keeps
/// its bits, and gaps are left untouched. The parts of a `concat` are packed one by one.
GEMMSMITH_API void pack(const TensorView& b, const TensorView& out, Stream stream = nullptr);
GEMMSMITH_API void pack(const Quantized& b, const Quantized& out, Stream stream = nullptr);

}  // namespace gemmsmith
