#pragma once

// Turns tensors into 8-bit ones with scales, and back. On a GPU none of these calls synchronises.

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
  /// range, widened to include 0, to that of int8. They are written in float32, and zero points in int32.
  fitted,
  /// The same, rounded up to a power of two.
  power_of_two,
  /// The scales and zero points of `out` are read, and only its values are written.
  given
};

/// Stores `x`, of any float type, in `out`, whose values have its shape. All may have any strides.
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

}  // namespace gemmsmith
