#pragma once

// Narrow tensors with scales.

#include <cstdint>
#include <optional>

#include "gemmsmith/export.hpp"
#include "gemmsmith/formats.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

/// The elements of a matrix that share a scale. -1 is a whole axis. Blocks start at index 0, and the last may be short.
struct Block {
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  bool operator==(const Block&) const = default;
};

/// A tensor whose real values are `(values - zero_point) · scales · global_scale`.
struct GEMMSMITH_API Quantized {
  /// float8_e4m3fn, float8_e5m2 or int8. Or a 4-bit type, packed along the axis of its blocks.
  TensorView values;
  /// Any float type. Without a `block` they broadcast against `values`. With one, their last two axes count blocks.
  /// float8_e8m0fnu makes the tensor an MX one, whose `block` is (1, 32) or (32, 1).
  TensorView scales;
  std::optional<Block> block = {};
  /// Of int8 and int4 only: integers, laid out by the same rule as the scales.
  std::optional<TensorView> zero_point = {};
  /// Of nvfp4 only, where none means 1: floats that broadcast against `values`, with size 1 along the packed axis.
  std::optional<TensorView> global_scale = {};
  /// Whether 4-bit values are in the order that tensor cores take them, which `pack` writes. The packed axis is then a
  /// multiple of 32 long, and element 8i + 2q + h of each 32 (i, q < 4 and h < 2) lies at their nibble 8q + 4h + i.
  bool fragment_order = false;

  /// An MX tensor (..., N, K) with blocks along K, which `transposed` makes a weight. `scales` are (..., N, ceil(K /
  /// 32)). The `values` of mxfp4 are (..., N, K / 2), or (..., N, K / 32, 16) if those two axes can be viewed as one.
  /// Each is uint8 or of its own type.
  static Quantized mx(Format format, const TensorView& values, const TensorView& scales);

  bool is_mx() const { return scales.dtype == DType::float8_e8m0fnu; }
  /// It follows from the types of the values and the scales.
  Format format() const;
  /// That of its format: 0, or how many elements each block must have.
  int group() const { return info_of(format()).group; }
  /// That of the real values. It differs from `values.shape` where two share a byte.
  Dims shape() const;
  /// The same memory with the last two axes exchanged.
  Quantized transposed() const;
};

/// How scales are found from the values that they cover.
struct QuantizeOptions {
  /// Without one, the whole tensor has one scale. A 4-bit or MX format has groups along its rows, by default
  /// of the length that `formats` gives.
  std::optional<Block> block = {};
  /// Rounds each scale up to a power of two.
  bool power_of_two = false;
  /// If not, int8 and int4 also get zero points.
  bool symmetric = true;
};

}  // namespace gemmsmith
